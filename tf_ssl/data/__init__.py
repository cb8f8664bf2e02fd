"""From folders and data sets to batches of uint8 pixels."""
