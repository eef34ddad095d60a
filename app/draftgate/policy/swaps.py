"""When a live request may stop one backend so that another can load.

There are two occasions. A drafter that has collapsed gives way to speculation off. And the winner,
once it has been pushed out, comes back after a wait that doubles each time.
"""

from draftgate.policy.pricing import Quote, Quotes
from draftgate.policy.speeds.knowledge import Knowledge
from draftgate.policy.types import Observation, Snapshot

COLLAPSE = 1.05  # times as long as `off` that a drafter may take, since that time is an estimate
PAYBACK = 2.0  # times a swap's cost that must have been lost, since the way back costs as much
SHARE_IF_REPEATED = 0.35  # of PAYBACK, for a winner that is no better after its return
REPEATED = 0.15  # share of the time since its return that it has lost; noise loses less
FIRST_WAIT = 20.0  # times a swap's cost, in seconds served; so failed returns cost a few per cent
LASTED = 4.0  # times the next wait that a return must last, for the waits to start over
MOST_DOUBLINGS = 20  # of the wait, which by then is years; this keeps it a finite number


class Swaps:
    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._loser: str | None = None  # the drafter that was measured last
        self._lost = 0.0  # seconds that it has lately lost against `off`
        self._pushed_out: str | None = None  # the latest winner that a live request has stopped
        self._times = 0  # that it was pushed out again soon after its return
        self._wait = 0.0  # in costs of a swap
        self._least_cost = 0.0  # seconds; a return also costs what is lost until it is left again
        self._away = self._back = 0.0  # seconds served since it left, and since it returned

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

    def choose(self, quotes: Quotes, best: Quote, snapshot: Snapshot) -> Quote | None:
        """The profile to load in place of `best`, which is loaded, if any."""

        def cost(quote: Quote) -> float:
            return self.cost(quote, snapshot) + max(0.0, quote.prefill - best.prefill)

        winner, off = quotes.find(self._knowledge.winner(snapshot)), quotes.off
        if winner and not winner.option.resident:
            wait = self._wait if winner.option.profile == self._pushed_out else 0.0
            # With room for it, it is probably loading already, and the request need not wait.
            if self._away >= max(wait, not winner.option.evicts) * max(
                cost(winner), self._least_cost
            ):
                return winner
        is_slower = off and not off.option.resident and best.steady > off.steady
        lost = self._lost if best.option.profile == self._loser else 0.0
        is_repeated = self._loser == self._pushed_out and lost >= REPEATED * self._back
        payback = SHARE_IF_REPEATED * PAYBACK if is_repeated else PAYBACK
        return off if off and is_slower and lost >= payback * cost(off) > 0 else None

    def begin(self, chosen: Quote, snapshot: Snapshot, *, forced: bool) -> None:
        """`forced` means by a pin, a rule or what the request requires, and not by a collapse."""
        if chosen.option.resident:
            return
        lost, self._lost, winner = self._lost, 0.0, self._knowledge.winner(snapshot)
        stops_it = any(
            o.profile == winner and o.backend in chosen.option.evicts for o in snapshot.options
        )
        is_empty = not any(option.resident for option in snapshot.options)
        passes_it_over = is_empty and chosen.option.profile != winner
        if not (stops_it or passes_it_over):
            return
        self._least_cost = lost / PAYBACK
        cost = max(self.cost(chosen, snapshot), self._least_cost)
        has_lasted = self._back >= LASTED * FIRST_WAIT * 2**self._times * cost
        if has_lasted or winner != self._pushed_out:
            self._times = 0
        # One request that needs another profile does not keep the winner out.
        self._wait = FIRST_WAIT * 2**self._times if self._times or not forced else 0.0
        self._times = min(self._times + 1, MOST_DOUBLINGS)
        self._pushed_out, self._away, self._back = winner, 0.0, 0.0

    def end(
        self, quotes: Quotes, chosen: Quote, snapshot: Snapshot, seen: Observation, measured: bool
    ) -> None:
        """`measured` is False where the run says nothing of its profile's speed."""
        knowledge, off = self._knowledge, quotes.off
        seconds = seen.prefill_seconds + seen.decode_seconds
        if chosen.option.profile == knowledge.winner(snapshot):
            self._away, self._back = 0.0, self._back + seconds
        else:
            self._away += seconds
        if measured and off and not off.option.resident and off is not chosen:
            read = seen.prompt_tokens, seen.cached_tokens, max(1.0, seen.concurrency)
            on_off = knowledge.prefill.seconds(off.option.profile, *read)
            on_off += max(0, seen.generated - 1) * off.pace
            if chosen.option.profile != self._loser:
                self._loser, self._lost = chosen.option.profile, 0.0
            self._lost = max(0.0, self._lost + seconds - COLLAPSE * on_off)
