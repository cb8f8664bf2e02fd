"""Images with masks, boxes or depth maps."""
