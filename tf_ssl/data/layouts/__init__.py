"""Finds images, labels and splits in folders, archives, tables and catalogs."""
