"""The search for the augmentation that suits a set of images."""
