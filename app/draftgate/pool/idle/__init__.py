"""What the pool does while nobody waits: search for each model's best config."""
