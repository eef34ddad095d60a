"""Backends: their states, which of them fit in memory, and loading and stopping them."""
