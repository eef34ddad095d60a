"""The simulator and tune."""
