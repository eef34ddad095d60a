"""Enter a request that has ended in its model's audit, and offer it to the search."""

from dataclasses import replace

from draftgate.policy.types import Observation
from draftgate.pool.models.searcher import Replayable
from draftgate.pool.queue.lease import Lease, Ticket
from draftgate.search.served import Part, divide


class Bill:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._match = ticket.match  # as it arrived: a move points the ticket's at the answer
        self._parts: list[Part] = []

    def add(self, lease: Lease, seen: Observation) -> None:
        """Call before the attempt is recorded in its backend's caches."""
        model = self._ticket.model
        on = model.searcher.catalogue.candidate_of(lease.profile) if model.searcher else None
        is_command = bool(model.plans) and lease.profile == model.command
        on = on if is_command or model.can_audit else None
        self._parts.append(Part(on, is_command, seen, self._lost(lease, seen)))

    def settle(self, request: Replayable) -> None:
        ticket, parts = self._ticket, self._parts
        model, searcher, situation = ticket.model, ticket.model.searcher, ticket.situation
        if not any(part.seen.generated or part.seen.prompt_tokens for part in parts):
            return
        # One that was cut short may be what brought its backend down.
        is_sound = parts[-1].seen.finished and not ticket.suspect
        is_kept = searcher and is_sound and searcher.may_replay(request, situation)
        served = divide(request if is_kept else None, replace(situation), parts)
        if situation.pin is None:  # a pin was the client's choice, and says nothing of the gateway
            model.audit.add(served, by_idle_work=ticket.met_idle_work)
        if searcher:
            searcher.planner.saw(
                served.request, searcher.planner.winner if situation.pin else served.on
            )
        model.unsaved = True

    def _lost(self, lease: Lease, seen: Observation) -> int:
        """What a process evicted by itself, the bare command would have evicted too."""
        match, caches = self._match, lease.backend.caches
        if match is None or match.parent is None or not self._ticket.returns:
            return 0
        held = caches.entries.get(match.parent) or caches.evicted.get(match.parent)
        return max(0, match.shared - max(seen.cached_tokens, held.tokens if held else 0))
