"""Conversations' caches: which backend holds them, and how they move."""
