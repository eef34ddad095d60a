"""Starting a llama-server process, reading its log, and ending it."""
