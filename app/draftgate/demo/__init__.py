"""Fetches llama-server and small models, and shows routing at work."""
