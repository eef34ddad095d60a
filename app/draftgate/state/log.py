"""The log in `state_dir`, which all its gateways write and `draftgate logs` reads. It blocks."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

MAX_SIZE = 8 * 2**20  # bytes in each of the two files; some 5,000 requests
LOCK_TIMEOUT = 2.0  # seconds; another gateway holds the lock for one write


class SharedLog:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "logs" / "draftgate.log"
        self._older = self.path.with_name("draftgate.log.1")

    def append(self, text: str) -> None:
        """Raises OSError, also while `state_dir` has yet to be made."""
        self.path.parent.mkdir(exist_ok=True)
        with FileLock(self.path.with_suffix(".lock"), timeout=LOCK_TIMEOUT):
            with self.path.open("ab") as file:
                file.write(text.encode(errors="replace"))
                is_full = file.tell() > MAX_SIZE
            if is_full:
                self.path.replace(self._older)
                self.path.touch()

    def read(self, wait: Callable[[], bool] = lambda: False) -> Iterator[list[str]]:
        """The lines so far. Then, each time that `wait` returns True, those that are new."""
        done: dict[int, int] = {}  # bytes read, by inode, which a file keeps when it is renamed
        while True:
            lines, before, done = list[str](), done, {}
            with ExitStack() as stack:
                files: list[BinaryIO] = []
                for path in (self.path, self._older):  # in this order a rename hides neither
                    with suppress(FileNotFoundError):
                        files.insert(0, stack.enter_context(path.open("rb")))
                for file in files:
                    status = os.fstat(file.fileno())
                    start = (before | done).get(status.st_ino, 0)
                    start = file.seek(start if start <= status.st_size else 0)
                    *whole, _ = file.read().split(b"\n")
                    done[status.st_ino] = start + sum(len(line) + 1 for line in whole)
                    lines += (line.decode(errors="replace") for line in whole)
            yield lines
            if not wait():
                return
