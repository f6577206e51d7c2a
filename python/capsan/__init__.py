"""capsan is a command. This package holds only its pytest plugin."""
