"""Says what is wrong with a set-up, with the cause and the fix."""
