"""Second chances: when a profile that is not loaded has earned another look.

Each request adds the time that the profile would have saved, if it were as good as it can still
be hoped to be. It gets a look when that would pay for the swap several times, and each look that
it loses raises the bar.
"""

import math
from dataclasses import dataclass

from draftgate.policy.pricing import Quote, Quotes
from draftgate.policy.speeds.knowledge import Knowledge
from draftgate.policy.swaps import Swaps
from draftgate.policy.types import Snapshot

PAYBACK = 3.0  # there, back, and a while on the loser
GROWTH = 4.0  # of that, after each chance
FORGIVEN = 50  # requests that a profile serves for one chance to be forgotten
OPTIMISM = 1.4  # standard deviations
# Shares of a request's time that a profile may save, for all that is known.
LEAST_HOPE, MOST_HOPE = 0.01, 0.25
UNTRIED_HOPE = 0.1  # in a situation where it has not run
UNMEASURED_HOPE = 0.5  # it has run nowhere, and what a first look finds will pay for long


@dataclass(slots=True)
class _Account:
    hoped: float = 0.0  # seconds, since it last ran
    requests: int = 0  # over which that was summed
    set_back: bool = False  # it was left on the evidence of its latest runs
    chances: float = 0.0


class Chances:
    def __init__(self, knowledge: Knowledge, swaps: Swaps) -> None:
        self._knowledge, self._swaps = knowledge, swaps
        self._accounts = {name: _Account() for name in knowledge.records}

    def choose(self, quotes: Quotes, best: Quote, snapshot: Snapshot) -> Quote | None:
        """The profile to load for a look, if any has earned one."""
        if snapshot.waiting or snapshot.running or self._swaps.home or quotes.setback(best):
            return None
        for quote in quotes.all:
            if quote.option.resident or self._is_left_to_the_search(quote):
                continue
            account = self._accounts[quote.option.profile]
            affordable = account.hoped / (PAYBACK * GROWTH**account.chances)
            if (
                affordable > quote.load
                # On a request like those that raised the hope.
                and _hope(quotes, quote, best) >= account.hoped / account.requests / 2
                and affordable > self._swaps.whole_cost(quote, best, snapshot)
            ):
                return quote
        return None

    def _is_left_to_the_search(self, quote: Quote) -> bool:
        """The search notices when its winner slows down, but not when a loser to off recovers."""
        winner = self._knowledge.records.get(self._knowledge.preferred or "")
        if winner is None or winner.profile.baseline:
            return False
        return quote.record is not winner and quote.record.served

    def begin(self, quotes: Quotes, chosen: Quote, snapshot: Snapshot, trial: bool) -> None:
        own = self._accounts[chosen.option.profile]
        if not chosen.option.resident:
            if trial or (own.set_back and not own.chances):
                own.chances += 1
                if own.set_back:
                    chosen.record.decode.go_back()
            own.hoped, own.requests, own.set_back = 0.0, 0, False
            return
        own.chances = max(0.0, own.chances - 1 / FORGIVEN)
        for option in snapshot.options:
            if option.resident:
                continue
            account = self._accounts[option.profile]
            if quote := quotes.find(option.profile):
                hope = _hope(quotes, quote, chosen)
                account.set_back |= quote.saving(chosen) < 0 and quotes.setback(quote) > 0
            else:  # a rule would have forced the swap back
                hope = -PAYBACK * self._knowledge.load_seconds(option.profile)
            account.hoped = max(0.0, account.hoped + hope)
            account.requests += 1


def _hope(quotes: Quotes, quote: Quote, over: Quote) -> float:
    """Seconds that it would save on this request, if it is as good as it may be."""
    model = quote.record.decode
    if not quote.known:
        return UNMEASURED_HOPE * over.steady
    if setback := quotes.setback(quote):
        # Prefill is left out: whatever slowed its decode may have slowed that too.
        hope = quotes.tokens * (over.pace - math.exp(quote.log_pace - setback))
        return max(hope, LEAST_HOPE * over.steady)
    at_best = quote.log_pace - OPTIMISM * math.sqrt(quote.variance)
    if (long_run := model.long_run(quotes.point)) is not None:
        at_best = min(at_best, long_run)
    hope = (quote.saving(over) + quotes.tokens * (quote.pace - math.exp(at_best))) / over.steady
    least = UNTRIED_HOPE if long_run is None and not model.baseline else LEAST_HOPE
    rivals = sum([not other.option.resident for other in quotes.all])
    return min(max(hope, least), MOST_HOPE) * over.steady / rivals
