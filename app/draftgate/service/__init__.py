"""The gateway as a running program: its listener, signals and console."""
