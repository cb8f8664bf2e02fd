"""Ways to turn an encoder and some labels into a scored classifier."""
