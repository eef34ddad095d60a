"""The choice of a profile for each request, and rescue from a collapse. No I/O and no clock."""
