"""What one backend's slots and prompt cache are believed to hold."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from draftgate.routing.conversations import Match

CAPACITY = 64
RECALL_BYTES = 16 * 2**20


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


class Caches:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self.entries: OrderedDict[int, Cached] = OrderedDict()  # by thread, oldest first
        self.latest: Cached | None = None  # still in the slot that was given a task last
        self._capacity = capacity
        self._heads: OrderedDict[int, None] = OrderedDict()
        self._tasks = 0
        self._recall_bytes = 0

    def holds(self, match: Match) -> int:
        """Tokens of this prompt that need not be read again."""
        entry = self.entries.get(match.parent or 0)
        own = min(entry.tokens, match.shared) if entry else 0
        return max(own, match.head_tokens if match.head in self._heads else 0)

    def reachable(self, entry: Cached) -> int:
        """Tokens of it that could be saved to a file."""
        return entry.tokens if entry is self.latest else entry.prompt_tokens if entry.recall else 0

    def begin_task(self) -> int:
        """Any new task may push the latest conversation out of its slot."""
        self.latest = None
        self._tasks += 1
        return self._tasks

    def record(self, entry: Cached, head: int, task: int) -> None:
        self.forget(entry.thread)
        self.entries[entry.thread] = entry
        self._recall_bytes += entry.recall.size if entry.recall else 0
        self._heads[head] = None
        self._heads.move_to_end(head)
        if task == self._tasks:
            self.latest = entry
        if len(self.entries) > self._capacity:
            self.forget(next(iter(self.entries)))
        if len(self._heads) > self._capacity:
            self._heads.popitem(last=False)
        if self._recall_bytes > RECALL_BYTES:
            self._drop_oldest_recalls()

    def forget(self, thread: int) -> None:
        entry = self.entries.pop(thread, None)
        if entry and entry.recall:
            self._recall_bytes -= entry.recall.size

    def forget_up_to(self, entry: Cached) -> None:
        for older in [other for other in self.entries.values() if other.used <= entry.used]:
            self.forget(older.thread)

    def _drop_oldest_recalls(self) -> None:
        for entry in self.entries.values():
            if entry.recall and self._recall_bytes > RECALL_BYTES:
                self._recall_bytes -= entry.recall.size
                entry.recall = None
