"""What the commands and the Python API do, from settings to a result."""
