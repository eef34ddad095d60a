"""Routes, guards, a codec for each wire format, and the relay."""
