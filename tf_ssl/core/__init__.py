"""What every other part uses: settings, errors, messages, time and files."""
