"""The Python interface. Each command is a thin wrapper over it."""
