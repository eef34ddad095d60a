"""llama-server's HTTP API, and probes of what a server does."""
