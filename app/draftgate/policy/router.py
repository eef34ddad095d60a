"""The policy of one model: which profile runs each request."""

import math
from collections.abc import Sequence
from typing import Any

from draftgate.policy import stored
from draftgate.policy.choice import Choice, choice_of
from draftgate.policy.exploration import Explorer
from draftgate.policy.pricing import Pricing, Quote, Quotes
from draftgate.policy.rescue import Rescue
from draftgate.policy.rules import Rules
from draftgate.policy.speeds import learning
from draftgate.policy.speeds.features import point_of
from draftgate.policy.speeds.knowledge import Knowledge
from draftgate.policy.swaps import Swaps
from draftgate.policy.types import (
    Decision,
    Observation,
    Profile,
    Progress,
    Reason,
    Situation,
    Snapshot,
    SpeedRow,
)

BROKEN = math.log(2)  # in log time over speculation off; a short probe errs by less


class Router:
    """Holds no clock and draws no random numbers: the same calls give the same decisions."""

    def __init__(self, profiles: Sequence[Profile], *, explore: bool = True) -> None:
        self._explore = explore
        self._rules = Rules(profiles)
        self._knowledge = Knowledge(profiles)
        self._pricing = Pricing(self._knowledge)
        self._swaps = Swaps(self._knowledge)
        self._unloaded: set[str] = set()  # profiles that needed a swap at the latest request
        self._explorer = Explorer(self._knowledge)
        self._rescue = Rescue(self._knowledge, self._rules, self._pricing, self._swaps)

    def add_profile(self, profile: Profile) -> bool:
        """Returns whether it is new. One that is no longer offered keeps what was learned of it."""
        if profile.name in self._knowledge.records:
            return False
        self._knowledge.add_profile(profile)
        self._rules.profiles[profile.name] = profile
        return True

    def decide(self, situation: Situation, snapshot: Snapshot) -> Decision:
        """Changes nothing, so it can be asked again while a request waits. Raises NoProfile."""
        traffic = self._knowledge.traffic
        tokens = traffic.answer(situation.content)
        if situation.max_tokens is not None and situation.max_tokens > 0:
            tokens = min(tokens, situation.max_tokens)
        options, reason = self._rules.allowed(situation, snapshot.options, tokens, traffic.tick)
        quotes = self._pricing.quote(situation, snapshot, options, tokens)
        if len(options) == 1:
            return Choice(quotes, quotes.all[0], snapshot).decision(reason)
        return self._choose(quotes, snapshot)

    def _choose(self, quotes: Quotes, snapshot: Snapshot) -> Decision:
        resident = [quote for quote in quotes.all if quote.option.resident]
        best = _best(resident or quotes.all)
        winner = quotes.find(self._knowledge.winner(snapshot))
        if not resident:
            # Until replays have chosen, an earlier run may have shown the command to be broken.
            is_sound = winner and (snapshot.winner or not _is_broken(winner, quotes.off))
            first = winner if winner and is_sound else best
            return Choice(quotes, first, snapshot).decision(Reason.BEST)
        if winner and snapshot.winner and winner in resident and not winner.record.served:
            return Choice(quotes, winner, snapshot).decision(Reason.BEST)
        if swap := self._swaps.choose(quotes, best, snapshot):
            return Choice(quotes, swap, snapshot).decision(Reason.BEST)
        if self._explore and best.record.served and (trial := self._explorer.choose(quotes, best)):
            return Choice(quotes, trial.quote, snapshot, trial).decision(Reason.EXPLORE)
        return Choice(quotes, best, snapshot).decision(Reason.BEST)

    def begin(self, situation: Situation, decision: Decision) -> None:
        """The decision has been acted on."""
        choice = choice_of(decision)
        first_attempt = decision.reason is not Reason.FAILOVER and not (choice and choice.moves)
        if first_attempt:
            self._knowledge.traffic.begin(situation, choice.snapshot.running + 1 if choice else 1)
        if choice is None:
            return
        if choice.trial:
            self._explorer.begin(choice.trial)
        self._swaps.begin(choice.chosen, choice.snapshot, forced=decision.reason is not Reason.BEST)
        self._unloaded = {option.profile for option in choice.snapshot.options if option.evicts}

    def is_worried(self, situation: Situation, decision: Decision, progress: Progress) -> bool:
        """False where `review` would surely leave the attempt alone, and so needs no snapshot."""
        choice = choice_of(decision)
        return choice is not None and self._rescue.is_worried(situation, choice, progress)

    def review(
        self, situation: Situation, decision: Decision, progress: Progress, snapshot: Snapshot
    ) -> Decision | None:
        """Where a running attempt should move to, if anywhere. The snapshot leaves it out."""
        choice = choice_of(decision)
        move = choice and self._rescue.review(situation, choice, progress, snapshot)
        return move.decision(Reason.BEST) if move else None

    def observe(self, situation: Situation, decision: Decision, observation: Observation) -> None:
        """An attempt has ended, however it did."""
        knowledge, choice, seen = self._knowledge, choice_of(decision), observation
        record = knowledge.records[decision.profile]
        measured = learning.from_attempt(knowledge, record, situation, seen, choice)
        if seen.teaches:
            self._rules.observe(decision.profile, situation, seen, knowledge.traffic.tick)
        if choice is None:
            return
        stalled = choice.stalled.prefill_seconds if choice.stalled else 0.0
        seconds = max(stalled, seen.prefill_seconds + seen.decode_seconds)
        self._swaps.end(choice.quotes, choice.chosen, choice.snapshot, seen, measured)
        self._explorer.ran(decision.profile, seconds, seen.finished)
        if choice.trial:
            self._explorer.end(choice.trial, seconds, seen.generated, measured)

    def observe_load(self, profile: str, seconds: float) -> None:
        self._knowledge.add_load(profile, seconds)

    def observe_handoff(self, tokens: int, seconds: float) -> None:
        self._knowledge.add_handoff(tokens, seconds)

    def reading_seconds(self, profile: str, tokens: int) -> float:
        """To read a prompt of which nothing is cached."""
        return self._knowledge.prefill.seconds(profile, tokens, 0)

    def handoff_saving(self, profile: str, tokens: int) -> float:
        """Seconds gained by moving a cache of this size, over reading it again."""
        return self._knowledge.handoff_saving(profile, tokens, 0)

    def seed(
        self, profile: str, situation: Situation, observation: Observation, *, probe: bool = False
    ) -> None:
        """A measurement from a replay or `tune`, or from the short probe at start-up."""
        record = self._knowledge.records[profile]
        learning.from_replay(self._knowledge, record, situation, observation, probe)
        self._pricing.outlook.forget()

    def speeds(self, profile: str) -> list[SpeedRow]:
        return self._knowledge.records[profile].table.rows()

    def knows(self, profile: str) -> bool:
        return bool(self._knowledge.records[profile].decode.samples)

    def baseline_speed(self, situation: Situation) -> float | None:
        """Estimated tokens a second with speculation off."""
        for record in self._knowledge.records.values():
            if record.profile.baseline and record.decode.samples:
                return math.exp(-record.decode.typical(point_of(situation, situation.context)))
        return None

    def collapses_past(self, profile: str) -> float | None:
        return self._knowledge.records[profile].decode.collapses_past

    def advice(self) -> list[str]:
        untried = [
            name
            for name, record in self._knowledge.records.items()
            if name in self._unloaded
            and not (self.knows(name) if record.profile.baseline else record.served)
        ]
        if not untried:
            return []
        return [
            f"`draftgate tune` is needed to measure {', '.join(untried)}: there is no room "
            "beside what is loaded, and no request is made to wait for a trial's load."
        ]

    def export_profile(self, name: str) -> dict[str, Any]:
        return stored.export_profile(self._knowledge, name)

    def restore_profile(self, name: str, data: Any) -> None:
        """Raises ValueError, and changes nothing, if the data is damaged."""
        stored.restore_profile(self._knowledge, name, data)
        self._pricing.outlook.forget()

    def export_traffic(self) -> dict[str, Any]:
        return stored.export_traffic(self._knowledge)

    def restore_traffic(self, data: Any) -> None:
        """Raises ValueError, and changes nothing, if the data is damaged."""
        stored.restore_traffic(self._knowledge, data)
        self._pricing.outlook.forget()


def _best(quotes: list[Quote]) -> Quote:
    """The least costly of the measured. With only probes to go by, the first that is not broken."""
    known = [quote for quote in quotes if quote.known]
    if any(quote.record.served for quote in known):
        return min(known, key=lambda quote: quote.score)
    off = next((quote for quote in quotes if quote.record.profile.baseline), None)
    sound = [quote for quote in quotes if not _is_broken(quote, off)]
    return next((quote for quote in sound if not quote.wait), sound[0])


def _is_broken(quote: Quote, off: Quote | None) -> bool:
    return off is not None and off.known and quote.log_pace >= off.log_pace + BROKEN
