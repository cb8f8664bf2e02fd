"""A run on disk: its settings, devices, records, checkpoints and exports."""
