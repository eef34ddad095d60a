"""A codec for each wire format. No I/O."""
