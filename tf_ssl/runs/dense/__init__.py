"""Runs that carry an encoder to segmentation, detection or depth."""
