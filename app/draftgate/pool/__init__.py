"""The scheduler, and the processes, memory and caches that it owns."""
