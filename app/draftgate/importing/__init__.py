"""Commands as people paste them, turned into a config. Nothing in the text is ever executed."""
