"""Whether a running attempt should move: a rescue, or the end of a trial."""

import math

from draftgate.policy import patience
from draftgate.policy.choice import Choice
from draftgate.policy.pricing import Pricing, Quote, Quotes, guess_baseline
from draftgate.policy.rules import Rules
from draftgate.policy.speeds.knowledge import Knowledge
from draftgate.policy.swaps import Swaps
from draftgate.policy.types import NoProfile, Progress, Situation, Snapshot

MOST_MOVES = 2  # of one answer: off its first profile, and once more if that was a mistake
# Times its cost that a move must gain, since the gain is a forecast. A swap also has a way back.
PAYBACK, SWAP_PAYBACK = 1.5, 2.5
LONG_TRIAL = 128  # tokens, after which an attempt that is only a little behind has shown enough
# What is left of an answer: a share of the usual length, or of what it has run to so far.
REST_OF_USUAL, REST_OF_LONG = 0.85, 0.6
BURST = 3  # tokens that a drafter's step under way is credited with, since they come in bursts


class Rescue:
    def __init__(self, knowledge: Knowledge, rules: Rules, pricing: Pricing, swaps: Swaps) -> None:
        self._knowledge, self._rules, self._pricing, self._swaps = knowledge, rules, pricing, swaps

    def is_worried(self, situation: Situation, choice: Choice, progress: Progress) -> bool:
        if choice.rival_pace == math.inf or choice.moves >= MOST_MOVES:
            return False
        if (choice.generated or progress.generated) and not situation.rescuable:
            return False
        if progress.generated:
            stretch = choice.window.advance(progress, choice.rival_pace)
            return patience.looks_slow(*stretch, choice.rival_pace)
        prefill, read = self._knowledge.prefill, patience.most_read(progress)
        usual = min([prefill.seconds(quote.option.profile, read, 0) for quote in choice.quotes.all])
        return progress.prefill_seconds > patience.for_prefill(usual, prefill.measured)

    def review(
        self, situation: Situation, choice: Choice, progress: Progress, snapshot: Snapshot
    ) -> Choice | None:
        """The next attempt, if this one is to end."""
        if not self.is_worried(situation, choice, progress):
            return None
        generated, name = choice.generated + progress.generated, choice.chosen.option.profile
        quotes = self._requote(situation, snapshot, name, generated)
        if quotes is None:
            return None
        others = quotes.all[1:]
        for other in others:
            other.pace = max(other.pace, choice.left.get(other.option.profile, 0.0))
        # Only the way out of a collapse is worth a load.
        others = [
            other
            for other in others
            if other.pace < math.inf and (other.option.resident or other.record.profile.baseline)
        ]
        # Of the untried, speculation off is the one that cannot be broken.
        rivals = [quote for quote in others if quote.known or quote.record.profile.baseline]
        if not any(quote.record.profile.baseline for quote in others):
            rivals = rivals or others[:1]
        if not rivals:
            return None
        if progress.generated:
            tokens, seconds = choice.window.advance(progress, choice.rival_pace)
            stretch = tokens, seconds / self._knowledge.slowdowns.factor
            pace = stretch[1] / max(1, tokens)
            target = self._from_decode(quotes, rivals, snapshot, stretch)
        else:
            pace, target = math.inf, self._from_prefill(quotes, rivals, snapshot, progress)
            choice.stalled = progress if target else None
        if target is None:
            return None
        left = choice.left | {name: pace}
        return Choice(quotes, target, snapshot, None, choice.moves + 1, generated, left)

    def _requote(
        self, situation: Situation, snapshot: Snapshot, own: str, generated: int
    ) -> Quotes | None:
        """For the rest of the answer: on its own profile first, then wherever it may go."""
        traffic = self._knowledge.traffic
        tokens = max(REST_OF_USUAL * traffic.answer(situation.content), REST_OF_LONG * generated)
        if situation.max_tokens is not None and situation.max_tokens > 0:
            tokens = min(tokens, situation.max_tokens - generated)
        here = [option for option in snapshot.options if option.profile == own]
        if tokens < 1 or not here:
            return None
        try:
            allowed, _ = self._rules.allowed(
                situation, snapshot.options, generated + tokens, traffic.tick
            )
        except NoProfile:
            return None
        options = here + [option for option in allowed if option.profile != own]
        return self._pricing.quote(situation, snapshot, options, tokens, generated)

    def _from_decode(
        self, quotes: Quotes, rivals: list[Quote], snapshot: Snapshot, stretch: tuple[int, float]
    ) -> Quote | None:
        (tokens, seconds), own = stretch, quotes.all[0]
        pace = seconds / (tokens + (1 if own.record.profile.baseline else BURST))
        margin = patience.CROWDED_MARGIN if snapshot.running else patience.MARGIN
        allowance = patience.allowance(quotes.tokens)
        chosen, most = None, 0.0
        for rival in rivals:
            rival_pace = rival.pace
            if not rival.known:
                guess = rival.log_pace if own.known else guess_baseline(math.log(pace))
                rival_pace = math.exp(guess)
            behind = seconds / rival_pace - tokens
            if pace < margin * rival_pace or (behind < allowance and tokens < LONG_TRIAL):
                continue
            saving = quotes.tokens * (pace - rival_pace)
            payback = PAYBACK if rival.option.resident else SWAP_PAYBACK
            if saving < (payback - 1) * (rival.prefill + rival.load):
                continue  # whatever the rest, which is slow to work out
            cost = self._moving(rival, snapshot)
            later = own.future - rival.future
            if pace > 2 * own.pace or not own.known:  # the outlook does not know of this yet
                later = max(later, min(1.0, quotes.prospect.turns) * cost)
            if (net := saving + min(later, cost) - payback * cost) > most:
                chosen, most = rival, net
        return chosen

    def _from_prefill(
        self, quotes: Quotes, rivals: list[Quote], snapshot: Snapshot, done: Progress
    ) -> Quote | None:
        own, prefill, read = quotes.all[0], self._knowledge.prefill, patience.most_read(done)
        pace = done.prefill_seconds / read
        # Where little is known to be left, expect it to take as long again.
        left = max(pace * (done.to_prefill - read), 0.0 if done.prefilled else done.prefill_seconds)
        cached = max(0, quotes.context - done.to_prefill)
        chosen, most = None, 0.0
        for rival in rivals:
            # The search's winner may be a slow reader that makes up for it.
            expected = snapshot.winner if own.option.profile == snapshot.winner else None
            usual = prefill.seconds(
                expected or rival.option.profile, read, cached, snapshot.running + 1
            )
            if done.prefill_seconds < patience.for_prefill(
                usual, prefill.measured, snapshot.running
            ):
                continue
            slower = max(0.0, quotes.tokens * (rival.pace - own.pace)) if own.known else 0.0
            if (net := left - PAYBACK * self._moving(rival, snapshot) - slower) > most:
                chosen, most = rival, net
        return chosen

    def _moving(self, rival: Quote, snapshot: Snapshot) -> float:
        swap = 0.0 if rival.option.resident else self._swaps.cost(rival, snapshot)
        return rival.wait + rival.prefill + swap
