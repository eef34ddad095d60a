"""The policy of one model: which profile runs each request."""

from collections.abc import Sequence
from typing import Any

from draftgate.routing import rules
from draftgate.routing.table import Table
from draftgate.routing.types import (
    Decision,
    Observation,
    Option,
    Profile,
    Progress,
    Reason,
    Situation,
    Snapshot,
    SpeedRow,
    band_of,
)

USUAL_ANSWER = 300
USUAL_SPEED = 30.0
USUAL_PREFILL = 500.0


class Router:
    def __init__(self, profiles: Sequence[Profile], *, explore: bool = True, seed: int = 0) -> None:
        self._profiles = {profile.name: profile for profile in profiles}
        self._tables = {profile.name: Table() for profile in profiles}
        self._loads = dict.fromkeys(self._profiles, 10.0)
        self._explore = explore
        self._handoff_per_token = 1 / 20_000

    def decide(self, situation: Situation, snapshot: Snapshot) -> Decision:
        options, reason = rules.allowed(self._profiles, snapshot.options, situation, USUAL_ANSWER)
        tokens = min(USUAL_ANSWER, situation.max_tokens or USUAL_ANSWER)
        predicted = {o.profile: self._seconds(o, situation, tokens) for o in options}
        if len(options) == 1:
            return Decision(options[0].profile, reason, predicted, tokens)
        untried = [o for o in options if o.resident and not self._speed(o.profile, situation)]
        if untried and self._explore:
            return Decision(untried[0].profile, Reason.EXPLORE, predicted, tokens)
        return Decision(min(predicted, key=predicted.__getitem__), Reason.BEST, predicted, tokens)

    def _seconds(self, option: Option, situation: Situation, tokens: int) -> float:
        speed = self._speed(option.profile, situation) or USUAL_SPEED
        unread = situation.context - max(option.cached, option.movable)
        load = 0.0 if option.resident else self._loads[option.profile]
        move = option.movable * self._handoff_per_token
        return load + move + max(unread, 0) / USUAL_PREFILL + tokens / speed

    def _speed(self, profile: str, situation: Situation) -> float | None:
        for row in self.speeds(profile):
            if (row.context, row.turn) == (band_of(situation.context), situation.turn_kind):
                return row.tokens_per_second
        return None

    def begin(self, situation: Situation, decision: Decision, now: float) -> None:
        pass

    def review(
        self, situation: Situation, decision: Decision, progress: Progress, snapshot: Snapshot
    ) -> Decision | None:
        return None

    def observe(
        self, situation: Situation, decision: Decision, observation: Observation, now: float
    ) -> None:
        self.seed(decision.profile, situation, observation)

    def observe_load(self, profile: str, seconds: float) -> None:
        self._loads[profile] = seconds

    def observe_handoff(self, tokens: int, seconds: float) -> None:
        self._handoff_per_token = seconds / max(tokens, 1000)

    def seed(
        self, profile: str, situation: Situation, observation: Observation, *, probe: bool = False
    ) -> None:
        if observation.teaches and not probe:
            self._tables[profile].add(situation, observation)

    def speeds(self, profile: str) -> list[SpeedRow]:
        return self._tables[profile].rows()

    def knows(self, profile: str) -> bool:
        return bool(self.speeds(profile))

    def baseline_speed(self, situation: Situation) -> float | None:
        names = (name for name, profile in self._profiles.items() if profile.baseline)
        return next((self._speed(name, situation) for name in names), None)

    def worth(self, profile: str) -> float:
        return float(sum(row.requests for row in self.speeds(profile)))

    def advice(self) -> list[str]:
        return []

    def export_profile(self, name: str) -> dict[str, Any]:
        return {"table": self._tables[name].export()}

    def restore_profile(self, name: str, data: Any) -> None:
        self._tables[name] = Table.restore(data)

    def export_traffic(self) -> dict[str, Any]:
        return {}

    def restore_traffic(self, data: Any) -> None:
        if not isinstance(data, dict):
            raise ValueError("stored traffic is not a mapping")
