"""Which config is fastest, and what it has gained: what to replay next, and what that shows.

No I/O and no clock. `planner.py` is the place to start.
"""

from draftgate.search.candidates import OFF, Candidate, Source

__all__ = ["OFF", "Candidate", "Source"]
