"""What the commands share: flags, and text and CSV output."""
