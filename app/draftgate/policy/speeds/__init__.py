"""Speeds and traffic, as learned from live requests."""
