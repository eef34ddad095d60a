"""When to stop one backend so that another can load.

A swap is made once the time lost by not making it, with what the conversation at hand stands to
gain, would pay for it and for the way back. Swaps that did not pay raise that bar.
"""

import math

from draftgate.routing.knowledge import Knowledge
from draftgate.routing.outlook import Outlook
from draftgate.routing.pricing import Quote, Quotes
from draftgate.routing.types import Snapshot

PAYBACK = 2.0
MOST_PAYBACK = 12.0
# Swaps are rationed as well. One that ends a collapse is made all the same, and owed.
REQUESTS_PER_SWAP = 20
SWAPS_SAVED = 4.0
FORESIGHT = 0.5  # the trust put in a forecast of gains, beside those already forgone
ENDED = 0.1  # a conversation less likely than this to go on has no cache worth keeping


class Swaps:
    def __init__(self, knowledge: Knowledge, outlook: Outlook) -> None:
        self._knowledge, self._outlook = knowledge, outlook
        self._forgone = dict.fromkeys(knowledge.records, 0.0)
        self._payback = PAYBACK
        self._ration = SWAPS_SAVED
        self._left: str | None = None  # the profile that the last swap put out
        self._unpaid = 0.0  # seconds that the last swap has yet to win back
        self._on_trial = False
        self.absent: set[str] = set()  # profiles that needed a swap at the latest request

    def cost(self, quote: Quote, snapshot: Snapshot) -> float:
        """Seconds that loading this profile takes from everyone, but for the request's prefill."""
        knowledge, option = self._knowledge, quote.option
        if not option.evicts:
            return quote.load
        seconds = quote.load * (1 + snapshot.waiting)
        if any(o.running for o in snapshot.options if o.backend in option.evicts):
            seconds += quote.steady * (1 + snapshot.waiting)  # they must end first
        for held in snapshot.held:
            if held.backend in option.evicts:
                if held.movable:
                    again = knowledge.handoff_seconds(held.tokens)
                else:
                    again = knowledge.prefill.seconds(option.profile, held.tokens, 0)
                seconds += again * knowledge.traffic.will_return(held)
        return seconds

    def choose(self, quotes: Quotes, best: Quote, snapshot: Snapshot, guess: bool) -> Quote | None:
        """The profile to load, if any pays. With `guess`, one that is untried may."""
        chosen, most = None, 0.0
        for quote in quotes.all:
            if quote.option.resident or quote.steady >= best.steady or not (quote.known or guess):
                continue
            if (net := self._net_gain(quotes, quote, best, snapshot)) > most:
                chosen, most = quote, net
        return chosen

    def _net_gain(self, quotes: Quotes, quote: Quote, best: Quote, snapshot: Snapshot) -> float:
        option, baseline = quote.option, quote.record.profile.baseline
        gain = best.steady - quote.steady + self._forgone[option.profile]
        payback = self._payback
        if not option.evicts or (self._on_trial and option.profile == self._left):
            payback = 1.0
        elif self._ration < 2 and not baseline:
            payback = MOST_PAYBACK
        if option.handoff or not option.evicts:
            gain += self._later_gain(quotes, quote, best)
        elif not best.record.decode.is_unsettled:  # no trial could undo a mistake
            gain += self._gain_of_all(quotes, quote, best, snapshot)
        if gain < payback * quote.load:
            return 0.0
        cost = self.cost(quote, snapshot) + max(0.0, quote.prefill - best.prefill)
        if baseline and not option.handoff:
            # What must be read again grows with every turn, so waiting only makes it dearer.
            return gain - cost - (payback - 1) * quote.load
        return gain - payback * cost

    def _gain_of_all(self, quotes: Quotes, quote: Quote, best: Quote, snapshot: Snapshot) -> float:
        """Without hand-off a swap is for long: what every open conversation would gain by it."""
        own, other = quote.option.profile, best.option.profile
        staying = quotes.prospect.staying
        if own not in staying or other not in staying:
            return 0.0
        gain, traffic = staying[other] - staying[own], self._knowledge.traffic
        for held in snapshot.held:
            later = self._outlook.prospect(quotes.point, traffic.stage(held), snapshot.options)
            weight = traffic.will_return(held) / later.goes_on
            gain += weight * (later.staying[other] - later.staying[own])
        return FORESIGHT * gain

    def _later_gain(self, quotes: Quotes, quote: Quote, best: Quote) -> float:
        """What the conversation's later turns would gain, less what those between them lose."""
        prospect, name = quotes.prospect, quote.option.profile
        if name not in prospect.seconds or best.option.profile not in prospect.seconds:
            return 0.0
        turns = prospect.turns
        gain = prospect.staying[best.option.profile] - prospect.seconds[name]
        gain = min(gain, turns * (best.steady - quote.steady))
        others = self._knowledge.traffic.gap - 1
        gain -= turns * others * max(0.0, quote.record.recent_lag - best.record.recent_lag)
        return gain / (1 + others)

    def trial_cost(self, quote: Quote, best: Quote, snapshot: Snapshot) -> float:
        """Of loading it and coming back. Infinite where that would destroy a cache."""
        if not quote.option.evicts:
            return quote.load
        if not self._may_try(quote, snapshot):
            return math.inf
        return self.cost(quote, snapshot) + 2 * self._knowledge.load_seconds(best.option.profile)

    def _may_try(self, quote: Quote, snapshot: Snapshot) -> bool:
        option, traffic = quote.option, self._knowledge.traffic
        if self._ration < 2 or snapshot.waiting or self._on_trial:
            return False
        for other in snapshot.options:
            lost = other.cached > max(option.movable, option.cached) and not option.handoff
            if other.backend in option.evicts and (other.running or lost):
                return False
        return not any(
            held.backend in option.evicts and not held.movable and traffic.will_return(held) > ENDED
            for held in snapshot.held
        )

    def begin(self, quotes: Quotes, chosen: Quote, snapshot: Snapshot, trial: bool) -> None:
        self._ration = min(SWAPS_SAVED, self._ration + 1 / REQUESTS_PER_SWAP)
        self.absent = {option.profile for option in snapshot.options if option.evicts}
        if not chosen.option.resident:
            self._swapped(chosen, snapshot, trial)
            return
        if left := quotes.find(self._left or ""):
            self._unpaid -= left.steady - chosen.steady
            self._on_trial &= self._unpaid > 0 and self._ration < SWAPS_SAVED
        for option in snapshot.options:
            if option.resident:
                continue
            quote = quotes.find(option.profile)
            if quote is None:  # a rule would have forced the swap back
                gain = -PAYBACK * self._knowledge.load_seconds(option.profile)
            else:
                kept = [
                    other.steady
                    for other in quotes.all
                    if other.option.resident and other.option.backend not in option.evicts
                ]
                gain = chosen.steady - min([quote.steady, *kept])
            self._forgone[option.profile] = max(0.0, self._forgone[option.profile] + gain)

    def _swapped(self, chosen: Quote, snapshot: Snapshot, trial: bool) -> None:
        self._forgone = dict.fromkeys(self._forgone, 0.0)
        left = next(
            (o.profile for o in snapshot.options if o.backend in chosen.option.evicts), None
        )
        if left is None:
            return
        if self._left is not None and not self._on_trial:
            change = 1.5 if self._unpaid > 0 else 0.75
            self._payback = min(MOST_PAYBACK, max(PAYBACK, self._payback * change))
        self._ration = max(-SWAPS_SAVED, self._ration - 1)
        self._left, self._unpaid, self._on_trial = left, self.cost(chosen, snapshot), trial
