"""What is kept in `state_dir`."""
