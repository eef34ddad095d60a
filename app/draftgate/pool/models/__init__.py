"""A served model: its profiles, its candidates, and what is stored of it."""
