"""What an ended attempt tells the policy, the trust in hand-off, and the backend's record."""

import logging

from draftgate.policy.prompts.conversations import Match
from draftgate.policy.types import Observation
from draftgate.pool.cache.caches import Cached, Recall
from draftgate.pool.queue.lease import Lease
from draftgate.telemetry.requests import Reread

log = logging.getLogger(__name__)


def settle(lease: Lease, seen: Observation, recall: Recall | None, now: float) -> None:
    ticket, match = lease.ticket, lease.ticket.match
    assert match
    before = lease.backend.caches.entries.get(match.parent or 0)
    inherited = bool(lease.restored or (before and before.handed_off))
    seen.handed_off = inherited and seen.cached_tokens > lease.restored // 2
    seen.teaches &= not lease.backend.degraded
    if seen.drafted and lease.is_baseline:
        seen.teaches = False  # this is not the speed of `off`
        _distrust_the_toggle(lease)
    read = seen.prompt_tokens + seen.cached_tokens
    if read and seen.generated and ticket.cause == "route":
        ticket.situation.context = read  # it was an estimate
    lease.router.observe(ticket.situation, lease.route.decision, seen)
    ticket.model.unsaved = True
    settle_the_cache(lease, match, seen, recall, now)


def settle_the_cache(
    lease: Lease, match: Match, seen: Observation, recall: Recall | None, now: float
) -> None:
    backend, read = lease.backend, seen.prompt_tokens + seen.cached_tokens
    if lease.restored and read and seen.generated:
        expected = min(lease.restored, match.shared, read)
        lease.ticket.model.trust.judge(expected, lease.route.cached, seen.cached_tokens, now)
    if lease.restored and read and lease.switch == "handoff" and not seen.handed_off:
        lease.switch = "reread"
    if backend.server is not lease.server:
        return  # its caches have gone with its process
    backend.note_attempt(generated=seen.generated, finished=seen.finished)
    if read or seen.generated:
        read, turn = read or match.context, lease.ticket.situation.turn
        entry = Cached(match.thread, match.conversation, turn, read, read + seen.generated, now)
        entry.handed_off, entry.recall = seen.handed_off, recall if seen.generated else None
        backend.caches.record(entry, match.head, lease.task)


def count_reread(lease: Lease, seen: Observation) -> Reread | None:
    """Call before `settle`. Other servers than llama-server may not say what they had cached."""
    ticket, backend = lease.ticket, lease.backend
    if ticket.match is None or not lease.server.dialect.has_native_routes:
        return None
    if backend.server is not lease.server:
        return None  # what it held has gone with it
    turn, rereads = ticket.situation.turn, ticket.model.rereads
    return rereads.note(ticket.match, ticket.outline, turn, backend.caches, lease.task, seen)


def count_drafts(lease: Lease, seen: Observation) -> None:
    """Call only with the backend's own timings, where no drafts means none."""
    launch = lease.backend.plan.launch
    # An n-gram profile rightly drafts nothing for text that does not repeat.
    if launch and (seen.drafted or (launch.args.always_drafts() and not lease.route.fields)):
        lease.backend.note_drafts(seen.drafted, seen.generated)


def crowded_out(lease: Lease) -> None:
    """The server has emptied the slot, and the request gets one more try."""
    lease.ticket.cause, lease.ticket.alone = "failover", True
    if match := lease.ticket.match:
        lease.backend.caches.forget(match.thread)


def _distrust_the_toggle(lease: Lease) -> None:
    """If it drafted when told not to, `off` needs a process of its own."""
    if lease.route.fields and lease.backend.drafting.toggles:
        log.warning("%s ignored the toggle, which is no longer used.", lease.backend.label)
        lease.backend.note_probe(drafts=None, toggles=False)
