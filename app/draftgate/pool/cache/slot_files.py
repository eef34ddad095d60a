"""The slot files on disk. They hold users' text, so there are few and none stays long."""

import asyncio
import shutil
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from draftgate.engine.client.slots import SUFFIX, SlotFile, saved_as

LIFETIME = 1800.0  # seconds
DISK_MARGIN = 256 * 2**20  # bytes that a slot file must leave free


@dataclass(frozen=True, slots=True)
class Saved:
    file: SlotFile
    layout: str | None
    seconds: float  # that saving took
    at: float


class SlotFiles:
    def __init__(self, folder: Path, cap: int) -> None:
        self.cap = cap
        self._folder = folder
        self._saved: OrderedDict[int, Saved] = OrderedDict()  # by thread, oldest first
        self._in_use: dict[str, int] = {}  # being written or read, with their sizes
        self._serial = count(1)

    def get(self, thread: int) -> Saved | None:
        return self._saved.get(thread)

    async def make_room(self, size: int, keep_since: float) -> bool:
        """Drop older files until `size` fits the cap, and see that it fits the disk."""
        for thread, saved in list(self._saved.items()):
            if self._used() + size > self.cap and saved.at < keep_since:
                self.discard(thread)
        try:
            free = (await asyncio.to_thread(shutil.disk_usage, self._folder)).free
        except OSError:
            return False
        return self._used() + size <= self.cap and size + DISK_MARGIN <= free

    @contextmanager
    def writing(self, size: int) -> Iterator[str]:
        """A name for a new file, which is removed unless it is kept inside the block."""
        name = f"{next(self._serial)}{SUFFIX}"
        self._in_use[name] = size
        try:
            yield name
        finally:
            if self._in_use.pop(name, None) is not None:
                self._remove(name)

    def keep(self, thread: int, saved: Saved) -> bool:
        self.discard(thread)
        self._in_use[saved.file.name] = saved.file.size
        if self._used() > self.cap:
            return False
        del self._in_use[saved.file.name]
        self._saved[thread] = saved
        return True

    @contextmanager
    def consuming(self, thread: int) -> Iterator[Saved | None]:
        saved = self._saved.pop(thread, None)
        if saved:
            self._in_use[saved.file.name] = saved.file.size
        try:
            yield saved
        finally:
            if saved:
                del self._in_use[saved.file.name]
                self._remove(saved.file.name)

    def discard(self, thread: int) -> None:
        if saved := self._saved.pop(thread, None):
            self._remove(saved.file.name)

    async def sweep(self, now: float) -> None:
        """Remove old files, and those that a backend wrote after we had given up on them."""
        for thread in [t for t, saved in self._saved.items() if now - saved.at > LIFETIME]:
            self.discard(thread)
        with suppress(OSError):
            present = await asyncio.to_thread(lambda: {p.name for p in self._folder.iterdir()})
            known = {saved.file.name for saved in self._saved.values()} | self._in_use.keys()
            for name in present:
                if saved_as(name) not in known:
                    self._remove(name)

    def _used(self) -> int:
        return sum(saved.file.size for saved in self._saved.values()) + sum(self._in_use.values())

    def _remove(self, name: str) -> None:
        asyncio.get_running_loop().run_in_executor(None, _unlink, self._folder / name)


def _unlink(path: Path) -> None:
    with suppress(OSError):
        for file in [path, *(p for p in path.parent.iterdir() if saved_as(p.name) == path.name)]:
            file.unlink(missing_ok=True)
