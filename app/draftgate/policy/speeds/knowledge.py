"""All that the policy has measured of one model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from draftgate.policy.speeds.decode import DecodeModel
from draftgate.policy.speeds.prefill import PrefillModel
from draftgate.policy.speeds.slowdowns import Slowdowns
from draftgate.policy.speeds.table import Table
from draftgate.policy.speeds.traffic import Traffic
from draftgate.policy.types import Profile, Snapshot

USUAL_LOAD = 10.0  # seconds, until one has been timed
USUAL_HANDOFF = 0.02  # seconds; low, so that one is tried and timed even between quick requests
HANDOFF_TOKENS = 2000  # take as long to move as the hand-off's fixed part
NEWEST = 0.3  # the weight of the latest load or hand-off, so that about three make the mean


@dataclass(slots=True)
class Record:
    """One profile."""

    profile: Profile
    decode: DecodeModel
    table: Table = field(default_factory=Table)
    served: bool = False  # measured by more than a probe
    load_seconds: float | None = None


class Knowledge:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.records = {p.name: Record(p, DecodeModel(p.baseline)) for p in profiles}
        self.prefill = PrefillModel(list(self.records))
        self.traffic = Traffic()
        self.slowdowns = Slowdowns()
        self.handoff_scale: float | None = None

    def add_profile(self, profile: Profile) -> None:
        self.records[profile.name] = Record(profile, DecodeModel(profile.baseline))
        before, self.prefill = self.prefill, PrefillModel(list(self.records))
        for name in self.records:
            for row in before.export(name):
                self.prefill.add(name, *row)

    def winner(self, snapshot: Snapshot) -> str:
        """Until replays have chosen one, it is the user's command."""
        return snapshot.winner or next(iter(self.records))

    def load_seconds(self, profile: str) -> float:
        if (own := self.records[profile].load_seconds) is not None:
            return own
        return max((r.load_seconds or 0.0 for r in self.records.values()), default=0) or USUAL_LOAD

    def revision(self) -> int:
        """Goes up whenever some profile's speeds are seen in a new light."""
        return sum([record.decode.revision for record in self.records.values()])

    def handoff_seconds(self, tokens: float) -> float:
        scale = USUAL_HANDOFF if self.handoff_scale is None else self.handoff_scale
        return scale * (1 + tokens / HANDOFF_TOKENS)

    def handoff_saving(self, profile: str, tokens: int, cached: int) -> float:
        """Seconds gained by bringing `tokens` to a profile that holds `cached` of them."""
        if not self.prefill.measured:
            return math.inf  # it is tried, and so measured
        return self.prefill.seconds(profile, tokens - cached, cached) - self.handoff_seconds(tokens)

    def add_load(self, profile: str, seconds: float) -> None:
        record = self.records[profile]
        before = seconds if record.load_seconds is None else record.load_seconds
        # A first load from a cold disk says little of the next, so a quicker one counts for more.
        weight = 1 - NEWEST if seconds < before else NEWEST
        record.load_seconds = before + weight * (seconds - before)

    def add_handoff(self, tokens: int, seconds: float) -> None:
        scale = seconds / (1 + tokens / HANDOFF_TOKENS)
        before = scale if self.handoff_scale is None else self.handoff_scale
        self.handoff_scale = before + NEWEST * (min(scale, 4 * before + 1e-3) - before)
