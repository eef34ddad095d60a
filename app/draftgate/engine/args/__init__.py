"""llama-server's command line: reading it, and writing it for each build."""
