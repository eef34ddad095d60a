"""Metrics, the request log and the status page."""
