"""The policy of one model: which profile runs each request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from draftgate.routing import rules, saved
from draftgate.routing.exploration import Explorer, Trial, region_of
from draftgate.routing.knowledge import Knowledge, point_of
from draftgate.routing.pricing import Pricing, Quote, Quotes
from draftgate.routing.rescue import MOST_MOVES, Rescue, Window, looks_slow, remaining_tokens
from draftgate.routing.swaps import Swaps
from draftgate.routing.types import (
    Decision,
    NoProfile,
    Observation,
    Option,
    Profile,
    Progress,
    Reason,
    Situation,
    Snapshot,
    SpeedRow,
)

BROKEN = 2.0  # times slower than another in the start-up probe


@dataclass(slots=True)
class _Notes:
    """What was known at a decision, kept until its attempt ends."""

    quotes: Quotes
    chosen: Quote
    snapshot: Snapshot
    rival_pace: float  # seconds per token on the best other profile
    trial: Trial | None = None
    left: tuple[str, ...] = ()  # profiles that this answer has been moved off
    generated: int = 0  # by them
    window: Window = field(default_factory=Window)
    stalled: Progress | None = None  # the prefill that was given up


class Router:
    """Holds no clock and draws no random numbers: the same calls give the same decisions."""

    def __init__(self, profiles: Sequence[Profile], *, explore: bool = True, seed: int = 0) -> None:
        self._profiles = {profile.name: profile for profile in profiles}
        self._explore = explore
        self._knowledge = Knowledge(profiles)
        self._rests = rules.Rests(self._profiles)
        self._pricing = Pricing(self._knowledge)
        self._explorer = Explorer(self._knowledge, self._pricing)
        self._swaps = Swaps(self._knowledge)
        self._rescue = Rescue(self._knowledge, self._swaps)
        self._absent: set[str] = set()  # profiles that needed a swap at the latest request

    def decide(self, situation: Situation, snapshot: Snapshot) -> Decision:
        """Changes nothing, so it can be asked again while a request waits. Raises NoProfile."""
        tokens = self._knowledge.traffic.answer(situation.content)
        if situation.max_tokens is not None and situation.max_tokens > 0:
            tokens = min(tokens, situation.max_tokens)
        options, reason = self._allowed(situation, snapshot, tokens)
        quotes = self._pricing.quote(situation, snapshot, options, tokens)
        if len(options) == 1:
            return self._decision(quotes, quotes.all[0], snapshot, reason)
        resident = [quote for quote in quotes.all if quote.option.resident]
        best = _best(resident or quotes.all)
        if not any([quote.record.served for quote in quotes.all]) or not resident:
            return self._decision(quotes, best, snapshot, Reason.BEST)
        swap_costs = {}
        if len(resident) < len(options):
            if swap := self._swaps.choose(quotes, best, snapshot, self._explore):
                return self._decision(quotes, swap, snapshot, Reason.BEST)
            swap_costs = self._swaps.trial_costs(quotes, best, snapshot)
        if self._explore and best.record.served:
            if trial := self._explorer.choose(quotes, best, snapshot.running + 1, swap_costs):
                return self._decision(quotes, trial.quote, snapshot, Reason.EXPLORE, trial)
        return self._decision(quotes, best, snapshot, Reason.BEST)

    def _allowed(
        self, situation: Situation, snapshot: Snapshot, tokens: float
    ) -> tuple[Sequence[Option], Reason]:
        options, reason = rules.allowed(self._profiles, snapshot.options, situation, tokens)
        awake = self._rests.awake(options, situation, self._knowledge.traffic.tick)
        return awake, Reason.RULE if len(awake) < len(options) else reason

    def _decision(
        self,
        quotes: Quotes,
        chosen: Quote,
        snapshot: Snapshot,
        reason: Reason,
        trial: Trial | None = None,
    ) -> Decision:
        rivals = [quote.pace if quote.known else 0.0 for quote in quotes.all if quote is not chosen]
        rival_pace = min(rivals, default=math.inf) or min([quote.pace for quote in quotes.all]) / 2
        return Decision(
            chosen.option.profile,
            reason,
            {quote.option.profile: quote.seconds for quote in quotes.all},
            round(quotes.tokens),
            chosen.prefill if self._knowledge.prefill.measured else None,
            chosen.reread,
            _Notes(quotes, chosen, snapshot, rival_pace, trial),
        )

    def begin(self, situation: Situation, decision: Decision, now: float) -> None:
        """The decision has been acted on."""
        notes = _notes_of(decision)
        first_attempt = decision.reason is not Reason.FAILOVER and not (notes and notes.left)
        if first_attempt:
            self._knowledge.traffic.begin(situation)
        if notes is None:
            return
        if notes.trial:
            self._explorer.begin(notes.trial)
        if situation.pin is None and (first_attempt or not notes.chosen.option.resident):
            self._swaps.begin(notes.quotes, notes.chosen, notes.snapshot, bool(notes.trial))
            self._absent = {option.profile for option in notes.snapshot.options if option.evicts}
            self._tally(notes.quotes)

    def _tally(self, quotes: Quotes) -> None:
        """Keep count of what each profile is worth to the traffic."""
        known = sorted([quote for quote in quotes.all if quote.known], key=lambda q: q.steady)
        if not known:
            return
        for record in self._knowledge.records.values():
            record.worth *= 0.995
        for quote in known:
            quote.record.habit += 0.1 * (quote.steady - known[0].steady - quote.record.habit)
        runner_up = known[1].steady if len(known) > 1 else math.inf
        known[0].record.worth += min(runner_up - known[0].steady, known[0].steady)

    def review(
        self, situation: Situation, decision: Decision, progress: Progress, snapshot: Snapshot
    ) -> Decision | None:
        """Where a running attempt should move to, if anywhere."""
        notes = _notes_of(decision)
        if notes is None or notes.rival_pace == math.inf or len(notes.left) >= MOST_MOVES:
            return None
        generated, trial = notes.generated + progress.generated, notes.trial is not None
        if generated and not situation.rescuable:
            return None
        stretch = notes.window.advance(progress, notes.rival_pace)
        if progress.generated:
            if not looks_slow(*stretch, notes.rival_pace, trial):
                return None
        elif progress.prefill_seconds < min([quote.prefill for quote in notes.quotes.all]) / 4:
            return None
        usual = self._knowledge.traffic.answer(situation.content)
        limit = situation.max_tokens if (situation.max_tokens or 0) > 0 else None
        tokens = remaining_tokens(usual, generated, limit)
        options = self._options_midway(situation, snapshot, decision.profile, generated, tokens)
        if tokens < 1 or len(options) < 2:
            return None
        quotes = self._pricing.quote(situation, snapshot, options, tokens, generated)
        own, *others = quotes.all
        rivals = [quote for quote in others if self._may_take_over(quote, notes)]
        if not rivals:
            return None
        if progress.generated:
            self._pricing.reguess(rivals, stretch, own)
            target = self._rescue.from_decode(quotes, own, rivals, snapshot, stretch, trial)
        else:
            target = self._rescue.from_prefill(quotes, own, rivals, snapshot, progress)
            notes.stalled = progress if target else None
        if target is None:
            return None
        move = self._decision(quotes, target, snapshot, Reason.BEST)
        if moved := _notes_of(move):
            moved.left, moved.generated = (*notes.left, decision.profile), generated
        return move

    def _options_midway(
        self, situation: Situation, snapshot: Snapshot, own: str, generated: int, tokens: float
    ) -> list[Option]:
        """The attempt's own option, then the others that the rules allow by now."""
        try:
            allowed, _ = self._allowed(situation, snapshot, tokens)
        except NoProfile:
            return []
        depth = situation.context + generated + tokens
        others = [
            option
            for option in allowed
            if option.profile != own
            and not rules.forbids(self._profiles[option.profile], depth, situation.turn)
        ]
        own_option = [option for option in snapshot.options if option.profile == own]
        return own_option and own_option + others

    def _may_take_over(self, quote: Quote, notes: _Notes) -> bool:
        if quote.option.profile in notes.left:  # only if it was left for one that was untried
            return not notes.chosen.known
        # Of the untried, speculation off is the one that cannot be broken.
        return quote.known or quote.record.profile.baseline

    def observe(
        self, situation: Situation, decision: Decision, observation: Observation, now: float
    ) -> None:
        """An attempt has ended, however it did."""
        knowledge, notes, seen = self._knowledge, _notes_of(decision), observation
        before = notes.generated if notes else 0
        conversation = knowledge.traffic.conversation(situation.conversation)
        if seen.finished and seen.teaches and seen.generated:
            knowledge.traffic.add_answer(situation.content, before + seen.generated)
        blind = seen.handed_off
        if conversation and notes:
            backend = notes.chosen.option.backend
            blind |= conversation.blind == backend and seen.cached_tokens > 0
            conversation.blind = backend if blind else None
            conversation.answer = before + seen.generated
        measured = False
        if seen.teaches:
            measured = self._learn(decision.profile, situation, seen, notes, blind)
        if notes is None:
            return
        seconds = seen.prefill_seconds + seen.decode_seconds
        if notes.stalled:
            seconds = max(seconds, notes.stalled.prefill_seconds)
        region = region_of(notes.quotes, notes.snapshot.running + 1)
        self._explorer.ran(decision.profile, region, seconds, seen.finished)
        if notes.trial:
            rival = notes.trial.rival
            lost = seconds - rival.prefill - seen.generated * rival.pace
            self._explorer.end(notes.trial, max(lost, notes.trial.cost / 2), measured)

    def _learn(
        self,
        profile: str,
        situation: Situation,
        seen: Observation,
        notes: _Notes | None,
        blind: bool,
    ) -> bool:
        knowledge = self._knowledge
        record = knowledge.records[profile]
        record.table.add(situation, seen)
        self._rests.add(profile, situation, seen, knowledge.traffic.tick)
        context, apart = situation.context, 0.0
        if notes:
            context, others = notes.quotes.context, notes.snapshot.running
            apart = max(0.0, 1 - notes.chosen.option.running / others) if others else 0.0
            if (stalled := notes.stalled) and not (seen.prompt_tokens and seen.prefill_seconds):
                tokens = stalled.prefilled or stalled.to_prefill / 2
                cached = max(0, context - stalled.to_prefill)
                knowledge.prefill.add(profile, tokens, cached, others + 1, stalled.prefill_seconds)
        counted = seen.prompt_tokens + seen.cached_tokens
        depth = (counted if 2 * counted > context else context) + seen.generated / 2
        point = point_of(situation, depth, seen.concurrency, apart)._replace(handed_off=blind)
        revision = record.decode.revision
        measured = knowledge.add_run(
            profile,
            point,
            seen,
            conversation=knowledge.traffic.conversation(situation.conversation),
            rival_pace=notes.rival_pace if notes else math.inf,
        )
        if record.decode.revision != revision:
            self._pricing.outlook.forget()
        return measured

    def observe_load(self, profile: str, seconds: float) -> None:
        self._knowledge.add_load(profile, seconds)

    def observe_handoff(self, tokens: int, seconds: float) -> None:
        self._knowledge.add_handoff(tokens, seconds)

    def seed(
        self, profile: str, situation: Situation, observation: Observation, *, probe: bool = False
    ) -> None:
        """A measurement from `tune`, or from the short probe at start-up."""
        if not observation.teaches:
            return
        if not probe:
            self._knowledge.records[profile].table.add(situation, observation)
        depth = situation.context + observation.generated / 2
        point = point_of(situation, depth, observation.concurrency)
        self._knowledge.add_run(profile, point, observation, probe=probe)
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

    def worth(self, profile: str) -> float:
        """Higher for a profile that is better kept resident. Ties go by the user's order."""
        order = list(self._profiles).index(profile)
        return self._knowledge.records[profile].worth + 1e-6 / (1 + order)

    def advice(self) -> list[str]:
        records = self._knowledge.records
        untried = [
            name
            for name in records
            if name in self._absent
            and not records[name].served
            and (not records[name].profile.baseline or not self.knows(name))
            and (
                self._knowledge.traffic.tick > 100
                or not self._explore
                or self._explorer.out_of_reach(3 * self._knowledge.load_seconds(name))
            )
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


def _notes_of(decision: Decision) -> _Notes | None:
    notes = decision.notes
    own = isinstance(notes, _Notes) and notes.chosen.option.profile == decision.profile
    return notes if own and isinstance(notes, _Notes) else None


def _best(quotes: list[Quote]) -> Quote:
    """The least costly of the measured. With only probes to go by, the first that is not broken."""
    if any([quote.record.served for quote in quotes]):
        return min([quote for quote in quotes if quote.known], key=lambda quote: quote.score)
    quickest = min([quote.log_pace for quote in quotes])
    sound = [quote for quote in quotes if quote.log_pace < quickest + math.log(BROKEN)]
    return next((quote for quote in sound if not quote.wait), sound[0])
