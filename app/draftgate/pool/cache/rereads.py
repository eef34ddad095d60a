"""Large reads of a prompt: why each was needed, what they add up to, and what would save them."""

import math
from collections import deque
from dataclasses import asdict
from statistics import median_high
from typing import Any

from draftgate.engine.client.prompt_cache import FLAG, MIB
from draftgate.policy.prompts.conversations import Match
from draftgate.policy.types import Observation
from draftgate.pool.cache.caches import Cached, Caches
from draftgate.pool.cache.differences import Outline, first_difference
from draftgate.pool.cache.prefix_changes import PrefixChanges, Total
from draftgate.telemetry.requests import REREAD_CAUSES, Reread, RereadCause

LARGE = 1024  # tokens
SHORTFALLS_KEPT = 100
HEADROOM = 1.25  # conversations grow


class Rereads:
    """Of one model, since the gateway started."""

    def __init__(self) -> None:
        self._totals = {cause: Total() for cause in REREAD_CAUSES}
        # Of evictions: the prompt cache that would have prevented it, and the seconds lost.
        self._shortfalls: deque[tuple[int, float]] = deque(maxlen=SHORTFALLS_KEPT)
        self.prefix_changes = PrefixChanges()

    def note(
        self,
        match: Match,
        outline: Outline | None,
        turn: int,
        caches: Caches,
        task: int,
        seen: Observation,
    ) -> Reread | None:
        """Call before `caches` has recorded the attempt, which was its backend's `task`."""
        before = caches.entries.get(match.parent or 0) or caches.evicted.get(match.parent or 0)
        cause, tokens = _explain(match, turn, before, task, seen)
        tokens, changes = min(tokens, seen.prompt_tokens), self.prefix_changes
        earlier = None
        if outline and tokens >= LARGE and cause in ("new", "prefix_changed"):
            earlier = changes.earlier(match, outline, is_new=cause == "new")
        if outline and seen.prompt_tokens + seen.cached_tokens >= LARGE:
            changes.remember(match, outline)
        if tokens < LARGE:
            return None
        reread = Reread(cause, tokens, seen.prefill_seconds * tokens / seen.prompt_tokens)
        if outline and earlier:
            cause = "prefix_changed"
            kept = before is not None and before.prompt_tokens - seen.cached_tokens < LARGE
            difference = first_difference(earlier, outline, kept_prompt=kept)
            reread = Reread(cause, tokens, reread.seconds, difference.where if difference else None)
            if difference:
                changes.count(difference, reread, outline.user_agent)
        self._totals[cause].add(reread)
        if cause == "evicted" and before:
            self._shortfalls.append((caches.bytes_to_keep(before), reread.seconds))
        return reread

    def describe(self) -> dict[str, Any]:
        return {cause: asdict(total) for cause, total in self._totals.items()}

    def advice(self, limit: int) -> list[str]:
        """For a prompt cache of `limit` bytes."""
        shortfalls = [(size, seconds) for size, seconds in self._shortfalls if size > limit]
        if not shortfalls:
            return []
        # Not the largest, which one return to an old conversation would make absurd.
        mib = math.ceil(HEADROOM * median_high(size for size, _ in shortfalls) / MIB)
        saved = [seconds for size, seconds in shortfalls if size <= mib * MIB]
        return [
            f"Conversations do not fit in the prompt cache. {FLAG} {mib} (MiB of host memory for "
            f"each process; now {limit // MIB}) would have saved {sum(saved):.1f} s in "
            f"{len(saved)} re-read{'s' * (len(saved) > 1)}."
        ]


def _explain(
    match: Match, turn: int, before: Cached | None, task: int, seen: Observation
) -> tuple[RereadCause, int]:
    """The cause, and the most tokens that it accounts for. A turn's new text is no re-read.

    `before` is what this process once held of the conversation.
    """
    cached, read = seen.cached_tokens, seen.prompt_tokens
    is_new = match.conversation == match.thread != match.parent and not (match.parent and turn)
    if is_new or match.parent is None:
        return "new" if is_new else "prefix_changed", read
    missing = match.shared - cached
    if before is None or (missing >= LARGE and before.tokens - cached < LARGE):
        return "swap", missing
    # The messages may look the same where the prompt is not, as when a template drops thinking.
    was_there = task == before.task + 1 or cached > match.head_tokens + LARGE
    if missing < LARGE or was_there:
        return "prefix_changed", max(match.shared, before.prompt_tokens) - cached
    return "evicted", missing
