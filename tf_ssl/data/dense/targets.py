"""The marks in the targets that dense tasks train on."""

NO_CLASS = -1  # of a pixel that does not count, or of a row that holds no box
IGNORED = -2  # of a box in which nothing is right or wrong: a crowd, or a "difficult" object
