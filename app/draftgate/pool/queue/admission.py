"""Admission by tokens, where slots share one KV cache: when it fills, every answer in it ends."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from draftgate.pool.queue.lease import Lease, Route, Ticket


def has_room(ticket: Ticket, route: Route, leases: list[Lease], queue: Iterable[Ticket]) -> bool:
    """Whether a request may start beside the `leases` on its backend. Alone, it always may."""
    running = [lease for lease in leases if not lease.ticket.light]
    if ticket.light or not running or not running[0].server.shares_context:
        return True
    capacity, taken = running[0].server.shared_tokens, 0
    for claimant, tokens in _claims(ticket, route, running, queue):
        taken += tokens
        if claimant.alone or (capacity and taken > capacity):
            return False
    return True


def _claims(
    ticket: Ticket, route: Route, running: list[Lease], queue: Iterable[Ticket]
) -> Iterator[tuple[Ticket, int]]:
    yield ticket, _claim(ticket, route)
    for lease in running:
        yield lease.ticket, _claim(lease.ticket, lease.route, lease.prompt, lease.generated)
    # Those who came first count too, or small requests would keep a large one out for good.
    for waiter in takewhile(lambda other: other.number < ticket.number, queue):
        if waiter.route and waiter.route.backend is route.backend and not waiter.light:
            yield waiter, _claim(waiter, waiter.route)


def _claim(ticket: Ticket, route: Route, prompt: int = 0, generated: int = 0) -> int:
    """The prompt and a likely answer. An agent's limit is far above that, if it gives one."""
    answer = generated + route.decision.expected_tokens
    context = ticket.match.context if ticket.match else 0
    return (prompt or context) + min(answer, ticket.situation.max_tokens or answer)
