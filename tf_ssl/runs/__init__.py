"""A run on disk: its settings, its record of images and its models."""
