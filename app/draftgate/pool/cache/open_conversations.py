"""The conversations that may go on, with the request that reads each again. No I/O and no clock.

The requests hold users' text, and never leave memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from draftgate.engine.client.prompt_cache import OVERWRITES_A_SLOT, TAKES_A_SAVED_PROMPT
from draftgate.policy.prompts.conversations import Match
from draftgate.policy.types import Situation
from draftgate.pool.cache.caches import Caches, Recall, worth

SHORTEST = 256  # tokens; a shorter prompt is read in about the time that its cache takes to load
MOST_CONVERSATIONS = 16  # bounds the reading that follows a stop
MOST_BYTES = 64 * 2**20  # of a model's requests; enough for conversations with many images
OPEN_FOR = 24 * 3600.0  # seconds after the last turn, so that a conversation outlasts a night
TRIES = 2  # failed reads of one request; a single failure may have come from outside


@dataclass(slots=True, eq=False)
class OpenConversation:
    match: Match
    situation: Situation
    tokens: int  # of its last prompt
    used: float
    backend: str  # the name of the one that served it last
    recall: Recall | None  # None where its request cannot be sent again
    is_routed: bool = True  # False where it came by a route that is only passed on
    failures: int = 0
    settled_in: int = 0  # the serial of the caches that it entered last, or found no room in

    @property
    def thread(self) -> int:
        return self.match.thread

    @property
    def can_be_read(self) -> bool:
        return self.recall is not None and self.failures < TRIES

    def shared_with(self, other: "OpenConversation") -> int:
        """The tokens with which both prompts begin."""
        ours, theirs = self.match, other.match
        return max(
            ours.head_tokens * (ours.head == theirs.head),
            ours.shared * (ours.parent == theirs.thread),
            theirs.shared * (theirs.parent == ours.thread),
        )


class OpenConversations:
    """Of one model."""

    def __init__(self) -> None:
        self._by_thread: dict[int, OpenConversation] = {}

    def add(self, latest: OpenConversation) -> None:
        self._by_thread.pop(latest.thread, None)
        if latest.tokens < SHORTEST:
            return
        others = self.dearest_first(latest.used)
        if latest.situation.turn:
            # The server overwrites a history that this one has replaced, as after a compaction.
            others = [o for o in others if latest.shared_with(o) < OVERWRITES_A_SLOT * o.tokens]
        kept = sorted([latest, *others], key=lambda c: -worth(c.tokens, latest.used - c.used))
        self._by_thread = {each.thread: each for each in kept[:MOST_CONVERSATIONS]}
        room = MOST_BYTES
        for each in self._by_thread.values():
            if each.recall and each.recall.size > room:
                each.recall = None
            room -= each.recall.size if each.recall else 0

    def dearest_first(self, now: float) -> list[OpenConversation]:
        """All lose worth at the same rate, so the order changes only when one is added."""
        self._by_thread = {t: c for t, c in self._by_thread.items() if now - c.used < OPEN_FOR}
        return list(self._by_thread.values())


def has_room(
    caches: Caches, wanted: OpenConversation, dearest_first: Sequence[OpenConversation]
) -> bool:
    """Whether a backend can take `wanted`, and lose neither a dearer one nor one in mid-talk."""
    rank = dearest_first.index(wanted) if wanted in dearest_first else 0
    evicted = caches.evicted_by(wanted.tokens)
    # The server takes over a saved prompt only if it is a better start than the slot's own.
    is_like_the_slot = caches.latest is not None and caches.latest.head == wanted.match.head
    most_shared = OVERWRITES_A_SLOT if is_like_the_slot else TAKES_A_SAVED_PROMPT
    return not any(
        other.thread in evicted or wanted.shared_with(other) >= most_shared * other.tokens
        for place, other in enumerate(dearest_first)
        if other.thread in caches.entries and (place < rank or other.situation.turn)
    )
