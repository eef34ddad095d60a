"""What requests would have taken on another profile. None runs twice, so it is an estimate."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple, Self

from draftgate.policy import stored
from draftgate.policy.speeds import features as f
from draftgate.policy.speeds.decode import SETBACK, DecodeModel
from draftgate.policy.speeds.knowledge import Knowledge
from draftgate.policy.types import Observation, Situation

BEYOND_DOUBT = 2.0  # standard deviations


class Part(NamedTuple):
    """One attempt of a request."""

    profile: str
    seen: Observation
    lost: int = 0  # prompt tokens that it read again, and that a single process would have kept


@dataclass(slots=True)
class Tally:
    """Of the requests that could be compared with one profile."""

    served: float = 0.0  # seconds
    reference: float = 0.0
    requests: int = 0
    estimated: int = 0  # of them, those that ran elsewhere

    @property
    def ratio(self) -> float | None:
        return self.reference / self.served if self.served and self.reference else None

    def add(self, other: Self) -> None:
        self.served += other.served
        self.reference += other.reference
        self.requests += other.requests
        self.estimated += other.estimated

    def export(self) -> list[list[float]]:
        return [list(astuple(self))]

    @classmethod
    def restore(cls, data: Any, key: str) -> Self:
        """Raises ValueError."""
        for served, reference, requests, estimated in stored.rows(data, key, 4, limit=1):
            stored.require(min(served, reference, requests, estimated) >= 0, key)
            return cls(served, reference, int(requests), int(estimated))
        return cls()


@dataclass(slots=True)
class Gain:
    """Against the user's own command, and against speculation off."""

    command: Tally = field(default_factory=Tally)
    off: Tally = field(default_factory=Tally)

    def add(self, other: Self) -> None:
        self.command.add(other.command)
        self.off.add(other.off)

    def export(self) -> dict[str, Any]:
        return {"command": self.command.export(), "off": self.off.export()}

    @classmethod
    def restore(cls, data: Any) -> Self:
        """Raises ValueError."""
        return cls(Tally.restore(data, "command"), Tally.restore(data, "off"))


def compared(
    knowledge: Knowledge, against: str, situation: Situation, parts: Sequence[Part], waited: float
) -> Tally:
    """One request, which `waited` for loads and hand-offs. Empty where `against` is unmeasured."""
    record, seconds = knowledge.records[against], 0.0
    elsewhere = any(part.profile != against for part in parts)
    if elsewhere and not record.decode.samples:
        return Tally()
    reader = next((part for part in parts if part.seen.generated), None)
    if reader:
        seconds = reader.seen.prefill_seconds * _reading_ratio(knowledge, against, reader)
    for profile, seen, _ in parts:
        if profile == against:
            seconds += seen.decode_seconds
        elif seen.generated > 1:
            depth = seen.prompt_tokens + seen.cached_tokens or situation.context
            point = knowledge.point(situation, depth, seen.concurrency)
            log_pace, used = _log_pace(record.decode, point), knowledge.records.get(profile)
            if used and _may_be_bad_luck(record.decode, used.decode, point, log_pace):
                seconds += seen.decode_seconds
            else:
                seconds += (seen.generated - 1) * math.exp(log_pace)
    served = waited + sum([seen.prefill_seconds + seen.decode_seconds for _, seen, _ in parts])
    is_sound = 0 < seconds < stored.LARGEST and 0 < served < stored.LARGEST
    return Tally(served, seconds, 1, elsewhere) if is_sound else Tally()


def _reading_ratio(knowledge: Knowledge, against: str, part: Part) -> float:
    read, cached, prefill = part.seen.prompt_tokens, part.seen.cached_tokens, knowledge.prefill
    if read < 1 or part.profile not in knowledge.records:
        return 1.0
    kept = min(part.lost, read - 1)
    theirs = prefill.seconds(against, read - kept, cached + kept)
    return theirs / prefill.seconds(part.profile, read, cached)


def _log_pace(model: DecodeModel, point: f.Point) -> float:
    """The kindest view of it: a profile is left when it seems slow, which may have passed."""
    log_pace = model.typical(point) - model.setback(point)
    # The long run's wide bands of depth would blur a cliff with the speed before it.
    long_run = None if _has_collapsed(model, point) else model.long_run(point)
    return long_run if long_run and log_pace - long_run > SETBACK else log_pace


def _has_collapsed(model: DecodeModel, point: f.Point) -> bool:
    return point.depth > (model.collapses_past or math.inf)


def _may_be_bad_luck(
    model: DecodeModel, used: DecodeModel, point: f.Point, log_pace: float
) -> bool:
    """A drafter is often left after a few hard answers. Gains within their noise are not shown."""
    if model.baseline or _has_collapsed(model, point):
        return False
    features = f.encode(point)
    _, variance = model.predict(point, features)
    return 0 < log_pace - used.typical(point, features) < BEYOND_DOUBT * math.sqrt(variance)
