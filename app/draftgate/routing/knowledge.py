"""All that the policy has measured of one model, and how a run adds to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from draftgate.routing import features as f
from draftgate.routing.decode import DecodeModel
from draftgate.routing.prefill import PrefillModel
from draftgate.routing.structure import Sample
from draftgate.routing.table import Table
from draftgate.routing.traffic import Conversation, Traffic
from draftgate.routing.types import Observation, Profile, Situation

USUAL_LOAD = 10.0
USUAL_HANDOFF = 0.02  # low, so that one is tried and measured even where requests are very quick
HANDOFF_TOKENS = 2000  # take as long to move as the hand-off's fixed part
FEWEST_STEPS = 4
PROBE_BLUR = 0.5**2  # a probe's prompt may flatter a drafter
CONTENT_INDEX = {content: index for index, content in enumerate(f.CONTENTS)}


@dataclass(slots=True)
class Record:
    """One profile."""

    profile: Profile
    decode: DecodeModel
    table: Table = field(default_factory=Table)
    served: bool = False  # measured by more than a probe
    load_seconds: float | None = None
    worth: float = 0.0  # fading sum of the seconds that it saves over the next best
    habit: float = 0.0  # fading mean of what recent requests would take on it, over the best


def point_of(situation: Situation, depth: float, load: float = 1.0, apart: float = 0.0) -> f.Point:
    return f.Point(
        max(1.0, depth),
        situation.turn > 0,
        CONTENT_INDEX[situation.content],
        f.temperature_of(situation.temperature),
        situation.images,
        max(1.0, load),
        apart,
    )


class Knowledge:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.records = {p.name: Record(p, DecodeModel(p.baseline)) for p in profiles}
        self.prefill = PrefillModel(list(self.records))
        self.traffic = Traffic()
        self.handoff_scale: float | None = None

    def load_seconds(self, profile: str) -> float:
        if (own := self.records[profile].load_seconds) is not None:
            return own
        return max((r.load_seconds or 0.0 for r in self.records.values()), default=0) or USUAL_LOAD

    def handoff_seconds(self, tokens: float) -> float:
        scale = USUAL_HANDOFF if self.handoff_scale is None else self.handoff_scale
        return scale * (1 + tokens / HANDOFF_TOKENS)

    def add_load(self, profile: str, seconds: float) -> None:
        record = self.records[profile]
        before = seconds if record.load_seconds is None else record.load_seconds
        # A first load from a cold disk says little of the next, so a quicker one counts for more.
        record.load_seconds = before + (0.7 if seconds < before else 0.3) * (seconds - before)

    def add_handoff(self, tokens: int, seconds: float) -> None:
        scale = seconds / (1 + tokens / HANDOFF_TOKENS)
        before = scale if self.handoff_scale is None else self.handoff_scale
        self.handoff_scale = before + 0.3 * (min(scale, 4 * before + 1e-3) - before)

    def add_run(
        self,
        profile: str,
        point: f.Point,
        seen: Observation,
        *,
        conversation: Conversation | None = None,
        rival_pace: float = math.inf,
        probe: bool = False,
    ) -> bool:
        """Returns whether it told anything of decode speed."""
        record = self.records[profile]
        self.prefill.add(
            profile, seen.prompt_tokens, seen.cached_tokens, point.load, seen.prefill_seconds
        )
        # A run cut short for being slow has few tokens, yet its time is good evidence.
        steps = max(seen.generated - 1, seen.decode_seconds / rival_pace)
        if steps < FEWEST_STEPS or seen.decode_seconds <= 0 or seen.generated < 1:
            return False
        value = max(-16.0, min(8.0, math.log(seen.decode_seconds / max(1, seen.generated - 1))))
        sample = Sample(point, value, steps, self.traffic.tick)
        if probe and not record.profile.baseline:
            sample.blur = PROBE_BLUR
        if conversation:
            sample.repeats = min(4, conversation.runs.get(profile, 0))
            conversation.runs[profile] = conversation.runs.get(profile, 0) + 1
        record.decode.add(sample)
        record.served |= not probe
        if conversation and not record.profile.baseline:
            self._add_luck(conversation, record, sample)
        return True

    def _add_luck(self, conversation: Conversation, record: Record, sample: Sample) -> None:
        """Text that drafts well on one turn tends to on the next, with other drafters too."""
        model, luck = record.decode, conversation.luck
        error = sample.value - model.typical(sample.point) - luck.get(record.profile.name, 0.0)
        limit = 3 * math.sqrt(model.noise)
        trust = model.noise / (model.noise + model.token_noise / sample.tokens)
        step = max(-limit, min(limit, error)) * trust / (2.5 + sample.repeats / 2)
        for name, other in self.records.items():
            if not other.profile.baseline:
                luck[name] = luck.get(name, 0.0) + (step if other is record else step / 2)
