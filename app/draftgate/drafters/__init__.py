"""Finds the drafters that were made for a model."""
