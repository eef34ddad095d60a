"""When to stop one backend so that another can load.

A swap is made once the time lost by not making it, with what the conversation at hand stands to
gain, would pay for it and for the way back. Swaps that did not pay raise that bar.
"""

from draftgate.routing.knowledge import Knowledge
from draftgate.routing.pricing import Quote, Quotes
from draftgate.routing.types import Snapshot

PAYBACK = 2.0
MOST_PAYBACK = 12.0
# Swaps are rationed as well. One that ends a collapse is made all the same, and owed.
REQUESTS_PER_SWAP = 20
SWAPS_SAVED = 4.0
ENDED = 0.1  # a conversation less likely than this to go on has no cache worth keeping


class Swaps:
    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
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
            gain = best.steady - quote.steady
            if quote.option.resident or gain <= 0 or not (quote.known or guess):
                continue
            name = quote.option.profile
            gain += self._forgone[name] + self._later_gain(quotes, quote, best)
            payback = self._payback if quote.option.evicts else 1.0
            if self._on_trial and name == self._left:
                payback = 1.0
            if gain < payback * quote.load:
                continue
            cost = self.cost(quote, snapshot) + max(0.0, quote.prefill - best.prefill)
            if quote.option.evicts and self._ration < 2 and not quote.record.profile.baseline:
                payback = MOST_PAYBACK
            if gain - payback * cost > most:
                chosen, most = quote, gain - payback * cost
        return chosen

    def _later_gain(self, quotes: Quotes, quote: Quote, best: Quote) -> float:
        """What the conversation's later turns would gain, less what those between them lose."""
        prospect, name = quotes.prospect, quote.option.profile
        if name not in prospect.seconds or best.option.profile not in prospect.seconds:
            return 0.0
        turns = prospect.turns
        gain = prospect.staying[best.option.profile] - prospect.seconds[name]
        gain = min(gain, turns * (best.steady - quote.steady))
        others = self._knowledge.traffic.gap - 1
        gain -= turns * others * max(0.0, quote.record.habit - best.record.habit)
        return gain / (1 + others)

    def trial_costs(self, quotes: Quotes, best: Quote, snapshot: Snapshot) -> dict[str, float]:
        """There and back, for each profile that could be loaded without destroying a cache."""
        costs = {}
        for quote in quotes.all:
            option = quote.option
            if option.resident:
                continue
            if not option.evicts:
                costs[option.profile] = quote.load
            elif self._may_try(quote, snapshot):
                back = self._knowledge.load_seconds(best.option.profile)
                costs[option.profile] = self.cost(quote, snapshot) + 2 * back
        return costs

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
