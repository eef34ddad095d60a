"""What one backend's slots and prompt cache are believed to hold."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice

from draftgate.engine.client.prompt_cache import PromptCache
from draftgate.policy.prompts.conversations import Match

MOST_ENTRIES = 256  # where sizes are unknown, or tiny
RECALL_BYTES = 16 * 2**20
HALF_LIFE = 900.0  # seconds of silence that halve the chance of another turn

_serial = count(1)


def worth(tokens: int, silence: float) -> float:
    """The tokens that a conversation would read again, times the chance that it goes on."""
    return tokens * float(0.5 ** (silence / HALF_LIFE))


@dataclass(frozen=True, slots=True)
class Recall:
    """A request that brings a conversation back from the prompt cache into a slot."""

    path: str
    body: Callable[[], bytes]
    size: int


@dataclass(slots=True)
class Cached:
    thread: int
    conversation: int
    turn: int
    prompt_tokens: int
    tokens: int  # the answer included
    used: float
    handed_off: bool = False
    recall: Recall | None = None
    # Filled in as it is recorded.
    head: int = 0
    task: int = 0
    size: int = 0  # bytes in the prompt cache


class Caches:
    def __init__(self, prompt_cache: PromptCache | None = None) -> None:
        self.serial = next(_serial)  # a backend that loses its caches gets a new one
        self.prompt_cache = prompt_cache or PromptCache()
        self.entries: OrderedDict[int, Cached] = OrderedDict()  # by thread, oldest first
        self.evicted: OrderedDict[int, Cached] = OrderedDict()  # to explain a re-read
        self.latest: Cached | None = None  # still in the slot that was given a task last
        self._tasks = 0
        self._recall_bytes = 0

    def holds(self, match: Match) -> int:
        """Tokens of this prompt that need not be read again."""
        entry = self.entries.get(match.parent or 0)
        own = min(entry.tokens, match.shared) if entry else 0
        if own >= match.head_tokens:
            return own
        has_head = any(other.head == match.head for other in reversed(self.entries.values()))
        return match.head_tokens if has_head else own

    def bytes_to_keep(self, entry: Cached) -> int:
        """The prompt cache that would still hold it, beside all that came after."""
        everything = (*self.entries.values(), *self.evicted.values())
        return sum(other.size for other in everything if other.task >= entry.task)

    def reachable(self, entry: Cached) -> int:
        """Tokens of it that could be saved to a file."""
        return entry.tokens if entry is self.latest else entry.prompt_tokens if entry.recall else 0

    def dearest_first(self, now: float) -> list[Cached]:
        return sorted(self.entries.values(), key=lambda each: -worth(each.tokens, now - each.used))

    def evicted_by(self, tokens: int) -> set[int]:
        """The threads that a new prompt of this length would push out."""
        entries = list(reversed(self.entries.values()))
        sizes = [self.prompt_cache.size(n) for n in (tokens, *(e.tokens for e in entries))]
        return {entries[rank - 1].thread for rank in self._overflow(sizes) if rank}

    def begin_task(self) -> int:
        """Any new task may push the latest conversation out of its slot."""
        self.latest = None
        self._tasks += 1
        return self._tasks

    def record(self, entry: Cached, head: int, task: int) -> None:
        self.forget(entry.thread)
        self.evicted.pop(entry.thread, None)
        entry.head, entry.task = head, task
        self.entries[entry.thread] = entry
        self._recall_bytes += entry.recall.size if entry.recall else 0
        if task == self._tasks:
            self.latest = entry
        self._evict()
        if self._recall_bytes > RECALL_BYTES:
            self._drop_cheapest_recalls()

    def forget(self, thread: int) -> None:
        if entry := self.entries.pop(thread, None):
            self._recall_bytes -= entry.recall.size if entry.recall else 0
            self.evicted[thread] = replace(entry, recall=None)
            if len(self.evicted) > MOST_ENTRIES:
                self.evicted.popitem(last=False)

    def forget_up_to(self, entry: Cached) -> None:
        for older in [other for other in self.entries.values() if other.used <= entry.used]:
            self.forget(older.thread)

    def _evict(self) -> None:
        """Forget what the next request would not find. The server drops the oldest first."""
        cache, newest_first = self.prompt_cache, list(reversed(self.entries.values()))
        # The server logs a size only once the conversation has left its slot.
        for entry in islice(newest_first, cache.in_slots + 1):
            entry.size = cache.size(entry.tokens)
        for rank in self._overflow([entry.size for entry in newest_first]):
            self.forget(newest_first[rank].thread)

    def _overflow(self, sizes: list[int]) -> Iterator[int]:
        """The ranks of the prompts that find no room, among these sizes with the newest first."""
        cache = self.prompt_cache
        saved, first_saved = 0, cache.in_slots - cache.makes_room_first
        for rank, size in enumerate(sizes[first_saved:], first_saved):
            saved += size
            # Older builds keep one prompt, however large, unless they keep none.
            is_kept = rank < cache.in_slots or (rank == first_saved and cache.limit > 0)
            if rank >= MOST_ENTRIES or (saved > cache.limit and not is_kept):
                yield rank

    def _drop_cheapest_recalls(self) -> None:
        """The dearest stays, however many images it holds."""
        now = max(entry.used for entry in self.entries.values())
        for entry in self.dearest_first(now)[:0:-1]:
            if entry.recall and self._recall_bytes > RECALL_BYTES:
                self._recall_bytes -= entry.recall.size
                entry.recall = None
