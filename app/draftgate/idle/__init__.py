"""Runs the replays that `search` asks for while no request waits."""
