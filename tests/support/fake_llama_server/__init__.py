"""A stand-in for llama-server. Standard library only, so that it starts in a blink.

Tests start it through tests/support/fake_llama.py.
"""
