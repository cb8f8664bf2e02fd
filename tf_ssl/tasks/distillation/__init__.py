"""A run in which a small student imitates a teacher."""
