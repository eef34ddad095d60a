"""The serving policy on a table of speeds and a virtual clock."""
