"""Which profile runs a request. No I/O, no clock, no global randomness."""
