"""One request's time, beside what the user's own command and `off` would have taken."""

from draftgate.policy.gain import Gain, Part, Tally
from draftgate.policy.types import Observation
from draftgate.pool.queue.lease import Lease, Ticket


class Bill:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._match = ticket.match  # as it arrived: a move points the ticket's at the answer
        self._parts: list[Part] = []

    def add(self, lease: Lease, seen: Observation) -> None:
        """Call before the attempt is recorded in its backend's caches."""
        self._parts.append(Part(lease.profile, seen, self._lost(lease, seen)))

    def settle(self) -> Gain:
        """Adds the request to its model's gain, and returns its share."""
        model = self._ticket.model
        if not (self._parts and model.plans):
            return Gain()
        off = next((name for name, plan in model.plans.items() if plan.baseline), None)
        share = Gain(self._against(model.command), self._against(off) if off else Tally())
        model.gain.add(share)
        model.unsaved = True
        return share

    def _against(self, profile: str) -> Tally:
        ticket = self._ticket
        return ticket.model.router.compared(profile, ticket.situation, self._parts, ticket.held_up)

    def _lost(self, lease: Lease, seen: Observation) -> int:
        """What a process evicted by itself, the bare command would have evicted too."""
        match, caches = self._match, lease.backend.caches
        if match is None or match.parent is None or not self._ticket.returns:
            return 0
        held = caches.entries.get(match.parent) or caches.evicted.get(match.parent)
        return max(0, match.shared - max(seen.cached_tokens, held.tokens if held else 0))
