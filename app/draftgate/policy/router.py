"""The policy of one model: which profile runs each request."""

import math
from collections.abc import Sequence
from typing import Any

from draftgate.policy import saved
from draftgate.policy.chances import Chances
from draftgate.policy.choice import Choice, choice_of
from draftgate.policy.exploration import Explorer
from draftgate.policy.gain import Part, Tally, compared
from draftgate.policy.pricing import Pricing, Quote, Quotes
from draftgate.policy.rescue import Rescue
from draftgate.policy.rules import Rules
from draftgate.policy.speeds import learning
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

BROKEN = math.log(2)  # slower than speculation off in the start-up probe
PREFERRED_WORTH = 1e9  # more than any profile can earn
ADVISE_AFTER = 50  # requests with no occasion for a trial


class Router:
    """Holds no clock and draws no random numbers: the same calls give the same decisions."""

    def __init__(self, profiles: Sequence[Profile], *, explore: bool = True) -> None:
        self._explore = explore
        self._rules = Rules(profiles)
        self._knowledge = Knowledge(profiles)
        self._pricing = Pricing(self._knowledge)
        self._swaps = Swaps(self._knowledge, self._pricing.outlook)
        self._chances = Chances(self._knowledge, self._swaps)
        self._explorer = Explorer(self._knowledge, self._pricing)
        self._rescue = Rescue(self._knowledge, self._rules, self._pricing, self._swaps)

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
        preferred = quotes.find(self._knowledge.preferred)
        if preferred and (not resident or (preferred in resident and not preferred.record.served)):
            return Choice(quotes, preferred, snapshot).decision(Reason.BEST)
        may_swap = 0 < len(resident) < len(quotes.all) and best.known
        if may_swap and (swap := self._swaps.choose(quotes, best, snapshot, self._explore)):
            return Choice(quotes, swap, snapshot).decision(Reason.BEST)
        if self._explore and resident and best.record.served:
            if may_swap and (look := self._chances.choose(quotes, best, snapshot)):
                return Choice(quotes, look, snapshot).decision(Reason.EXPLORE)
            if trial := self._explorer.choose(quotes, best):
                return Choice(quotes, trial.quote, snapshot, trial).decision(Reason.EXPLORE)
        return Choice(quotes, best, snapshot).decision(Reason.BEST)

    def begin(self, situation: Situation, decision: Decision, now: float) -> None:
        """The decision has been acted on."""
        notes = choice_of(decision)
        first_attempt = decision.reason is not Reason.FAILOVER and not (notes and notes.moves)
        if first_attempt:
            self._knowledge.traffic.begin(situation, notes.snapshot.running + 1 if notes else 1)
        if notes is None or situation.pin is not None:
            return
        if notes.trial:
            self._explorer.begin(notes.trial)
        if first_attempt or not notes.chosen.option.resident:
            on_trial = decision.reason is Reason.EXPLORE
            self._swaps.begin(notes.quotes, notes.chosen, notes.snapshot, on_trial)
            self._chances.begin(notes.quotes, notes.chosen, notes.snapshot, on_trial)
            if known := [(quote.steady, quote.record) for quote in notes.quotes.all if quote.known]:
                self._knowledge.count_worth(known)

    def is_worried(self, situation: Situation, decision: Decision, progress: Progress) -> bool:
        """False where `review` would surely leave the attempt alone, and so needs no snapshot."""
        notes = choice_of(decision)
        return notes is not None and self._rescue.is_worried(situation, notes, progress)

    def review(
        self, situation: Situation, decision: Decision, progress: Progress, snapshot: Snapshot
    ) -> Decision | None:
        """Where a running attempt should move to, if anywhere. The snapshot leaves it out."""
        notes = choice_of(decision)
        move = notes and self._rescue.review(situation, notes, progress, snapshot)
        return move.decision(Reason.BEST) if move else None

    def observe(
        self, situation: Situation, decision: Decision, observation: Observation, now: float
    ) -> None:
        """An attempt has ended, however it did."""
        knowledge, notes, seen = self._knowledge, choice_of(decision), observation
        record = knowledge.records[decision.profile]
        measured = learning.from_attempt(knowledge, record, situation, seen, notes)
        if seen.teaches:
            self._rules.rests.add(decision.profile, situation, seen, knowledge.traffic.tick)
        if notes is None:
            return
        stalled = notes.stalled.prefill_seconds if notes.stalled else 0.0
        seconds = max(stalled, seen.prefill_seconds + seen.decode_seconds)
        self._explorer.ran(decision.profile, seconds, seen.finished)
        if notes.trial:
            self._explorer.end(notes.trial, seconds, seen.generated, measured)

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
        """A measurement from `tune`, or from the short probe at start-up."""
        record = self._knowledge.records[profile]
        learning.from_test(self._knowledge, record, situation, observation, probe)
        self._pricing.outlook.forget()

    def speeds(self, profile: str) -> list[SpeedRow]:
        return self._knowledge.records[profile].table.rows()

    def knows(self, profile: str) -> bool:
        return bool(self._knowledge.records[profile].decode.samples)

    def baseline_speed(self, situation: Situation) -> float | None:
        """Estimated tokens a second with speculation off."""
        for record in self._knowledge.records.values():
            if record.profile.baseline and record.decode.samples:
                return math.exp(
                    -record.decode.typical(self._knowledge.point(situation, situation.context))
                )
        return None

    def compared(
        self, against: str, situation: Situation, parts: Sequence[Part], waited: float
    ) -> Tally:
        """A request that has ended and been observed, beside what `against` would have taken."""
        return compared(self._knowledge, against, situation, parts, waited)

    def collapses_past(self, profile: str) -> float | None:
        return self._knowledge.records[profile].decode.collapses_past

    def worth(self, profile: str) -> float:
        """Higher for a profile that is better kept resident. Ties go by the user's order."""
        record = self._knowledge.records[profile]
        if profile == self._knowledge.preferred:
            return PREFERRED_WORTH
        order = list(self._knowledge.records).index(profile)
        # Speculation off is the way out of a collapse, so it comes second at the least.
        return record.worth + 1e-6 / (1 + (min(order, 0.5) if record.profile.baseline else order))

    def prefer(self, profile: str | None) -> None:
        """The search's winner. Call it again when that changes, and on every new Router."""
        self._knowledge.preferred = profile

    def advice(self) -> list[str]:
        knowledge = self._knowledge
        no_occasion = knowledge.traffic.tick > ADVISE_AFTER or not self._explore
        untried = [
            name
            for name, record in knowledge.records.items()
            if name in self._swaps.absent
            and not (self.knows(name) if record.profile.baseline else record.served)
            and (no_occasion or self._explorer.out_of_reach(3 * knowledge.load_seconds(name)))
        ]
        if not untried:
            return []
        return [
            f"`draftgate tune` is needed to measure {', '.join(untried)}: on live requests, "
            "a trial would cost too much in swaps or lost caches."
        ]

    def export_profile(self, name: str) -> dict[str, Any]:
        return saved.export_profile(self._knowledge, name)

    def restore_profile(self, name: str, data: Any) -> None:
        """Raises ValueError, and changes nothing, if the data is damaged."""
        saved.restore_profile(self._knowledge, name, data)
        self._pricing.outlook.forget()

    def export_traffic(self) -> dict[str, Any]:
        return saved.export_traffic(self._knowledge)

    def restore_traffic(self, data: Any) -> None:
        """Raises ValueError, and changes nothing, if the data is damaged."""
        saved.restore_traffic(self._knowledge, data)
        self._pricing.outlook.forget()


def _best(quotes: list[Quote]) -> Quote:
    """The least costly of the measured. With only probes to go by, the first that is not broken."""
    known = [quote for quote in quotes if quote.known]
    if True in [quote.record.served for quote in known]:
        return min(known, key=lambda quote: quote.score)
    off = [quote.log_pace for quote in known if quote.record.profile.baseline]
    sound = [quote for quote in quotes if not off or quote.log_pace < off[0] + BROKEN]
    return next((quote for quote in sound if not quote.wait), sound[0])
