"""Metrics, the request log, stored state and the status page."""
