"""From a file to the uint8 pixels that a model takes: photos, deep images, bands and sound."""
