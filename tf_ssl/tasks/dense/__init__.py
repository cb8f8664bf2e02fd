"""A run that learns masks, boxes or depth maps."""
