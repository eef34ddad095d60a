"""Backends that die or hang, and the requests that may have caused it."""
