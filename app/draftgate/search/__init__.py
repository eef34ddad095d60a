"""The search for a model's best config: what to replay next, and what the replays have shown."""

from draftgate.search.candidates import OFF, Candidate, Source
from draftgate.search.planner import Finding, Search
from draftgate.search.requests import Request
from draftgate.search.visits import Replay, Visit, visit_size

__all__ = [
    "OFF",
    "Candidate",
    "Finding",
    "Replay",
    "Request",
    "Search",
    "Source",
    "Visit",
    "visit_size",
]
