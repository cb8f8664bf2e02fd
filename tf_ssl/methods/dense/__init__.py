"""Segmentation, detection and depth: the heads of Grill et al. 2020, on a backbone."""
