"""All that is known of llama-server and its forks. No other package spells any of it."""
