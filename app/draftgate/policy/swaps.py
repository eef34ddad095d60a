"""When to stop one backend so that another can load.

A swap is made once the time lost by not making it, with what open conversations stand to gain,
would pay for it and for the way back.
"""

from draftgate.policy.outlook import Outlook
from draftgate.policy.pricing import Quote, Quotes
from draftgate.policy.speeds.features import TOOL
from draftgate.policy.speeds.knowledge import Knowledge
from draftgate.policy.types import Snapshot

PAYBACK = 3.0  # times its cost
RETURN_PAYBACK = 0.5  # after a second chance, whose price included the way back
INTERVAL = 36  # requests between two swaps from off to a drafter, however cheap they seem
FORESIGHT = 0.5  # the trust put in a forecast of gains, beside those already forgone
SHORTEST_LOOK = 2  # requests of a second chance, after its first
LONGEST_LOOK = 30  # then it has become a stay


class Swaps:
    def __init__(self, knowledge: Knowledge, outlook: Outlook) -> None:
        self._knowledge, self._outlook = knowledge, outlook
        # Seconds that each profile would have saved since the last swap.
        self._forgone = dict.fromkeys(knowledge.records, 0.0)
        self._since = 0  # requests since the last swap
        self._next_swap = 0  # tick, from which a drafter may put out off again
        self.home: str | None = None  # the profile that a second chance has put out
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

    def whole_cost(self, quote: Quote, best: Quote, snapshot: Snapshot) -> float:
        return self.cost(quote, snapshot) + max(0.0, quote.prefill - best.prefill)

    def choose(self, quotes: Quotes, best: Quote, snapshot: Snapshot, guess: bool) -> Quote | None:
        """The profile to load, if any pays. With `guess`, one that is untried may."""
        chosen, most = None, 0.0
        rests = best.record.profile.baseline and self._knowledge.traffic.tick < self._next_swap
        for quote in quotes.all:
            if rests and quote.option.evicts and quote.option.profile != self.home:
                continue
            if quote.option.resident or quote.saving(best) <= 0 or not (quote.known or guess):
                continue
            if (net := self._net_gain(quotes, quote, best, snapshot)) > most:
                chosen, most = quote, net
        return chosen

    def _net_gain(self, quotes: Quotes, quote: Quote, best: Quote, snapshot: Snapshot) -> float:
        option = quote.option
        has_looked = self.home is None or self._since >= SHORTEST_LOOK
        payback = PAYBACK if option.evicts else 1.0
        if option.profile == self.home:
            payback = RETURN_PAYBACK if has_looked else PAYBACK
        gain = quote.saving(best) + self._forgone[option.profile]
        # Nothing is forecast from speeds that are new, or that may pass.
        is_settled = has_looked and not quotes.setback(best)
        if is_settled and option.evicts and not option.handoff:
            gain += self._forecast(quotes, quote, best, snapshot)
        if gain < payback * quote.load:
            return 0.0
        cost = self.whole_cost(quote, best, snapshot)
        if is_settled and quote.record.profile.baseline and not (option.handoff or best.credit):
            # What must be read again grows with every turn, so waiting only makes it dearer.
            return gain - cost - (payback - 1) * quote.load
        return gain - payback * cost

    def _forecast(self, quotes: Quotes, quote: Quote, best: Quote, snapshot: Snapshot) -> float:
        """Without hand-off a swap is for long: what every open conversation would gain by it."""
        own, other = quote.option.profile, best.option.profile
        staying = quotes.prospect.staying
        if own not in staying or other not in staying:
            return 0.0
        gain, traffic = staying[other] - staying[own], self._knowledge.traffic
        for held in snapshot.held:
            stage = traffic.stage(held)
            point = quotes.point._replace(content=TOOL) if stage[0] else quotes.point
            later = self._outlook.prospect(point, stage, snapshot.options)
            weight = traffic.will_return(held) / later.goes_on
            gain += weight * (later.staying[other] - later.staying[own])
        # The search's winner is left only for time that has been lost.
        return FORESIGHT * (min(0.0, gain) if best.credit else gain)

    def begin(self, quotes: Quotes, chosen: Quote, snapshot: Snapshot, trial: bool) -> None:
        self.absent = {option.profile for option in snapshot.options if option.evicts}
        if not chosen.option.resident:
            self._swapped(chosen, snapshot, trial)
            return
        self._since += 1
        if self._since > LONGEST_LOOK:
            self.home = None
        for option in snapshot.options:
            if option.resident:
                continue
            if quote := quotes.find(option.profile):
                kept = [
                    other
                    for other in quotes.all
                    if other.option.resident and other.option.backend not in option.evicts
                ]
                gain = max([other.saving(chosen) for other in (quote, *kept)])
            else:  # a rule would have forced the swap back
                gain = -PAYBACK * self._knowledge.load_seconds(option.profile)
            self._forgone[option.profile] = max(0.0, self._forgone[option.profile] + gain)

    def _swapped(self, chosen: Quote, snapshot: Snapshot, trial: bool) -> None:
        self._forgone, self._since = dict.fromkeys(self._forgone, 0.0), 0
        left = [o.profile for o in snapshot.options if o.backend in chosen.option.evicts]
        self.home = left[0] if trial and left else None
        if any(self._knowledge.records[name].profile.baseline for name in left):
            self._next_swap = self._knowledge.traffic.tick + INTERVAL
