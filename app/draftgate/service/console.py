"""Log lines, written by threads of their own: a full pipe must not stall the event loop."""

import io
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from draftgate.config.text import printable
from draftgate.state.log import SharedLog

BACKLOG = 10_000  # records; the oldest are dropped while they cannot be written
FLUSH_EVERY = 0.05
_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}

Entry = tuple[float, str]  # a time and a message


class _Writer(logging.Handler):
    def __init__(self, level: int, write: Callable[[list[Entry]], None]) -> None:
        super().__init__(level)
        self._write = write
        self._entries: deque[Entry] = deque(maxlen=BACKLOG)
        self._pending = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._entries.append(
            (record.created, _PREFIXES.get(record.levelno, "") + record.getMessage())
        )
        if not self._pending.is_set():
            self._pending.set()

    def close(self) -> None:
        self._closing = True
        self._pending.set()
        self._thread.join(timeout=1)
        super().close()

    def _run(self) -> None:
        batch: list[Entry] = []
        while self._entries or not self._closing:
            self._pending.wait()
            if not self._closing:
                self._pending.clear()
            batch += [self._entries.popleft() for _ in range(len(self._entries))]
            try:
                self._write(batch)
                batch = []
            except (OSError, ValueError):  # they are tried again with the next record
                batch = batch[-BACKLOG:]
            time.sleep(0 if self._closing else FLUSH_EVERY)


def _print(entries: list[Entry]) -> None:
    sys.stdout.write("".join(f"{_stamp('%X', at)} {message}\n" for at, message in entries))
    sys.stdout.flush()


def _dated(entries: list[Entry]) -> str:
    return "".join(
        f"{_stamp('%Y-%m-%d %H:%M:%S', at)} {line if line.isprintable() else printable(line)}\n"
        for at, message in entries
        for line in message.split("\n")
    )


def _stamp(form: str, at: float) -> str:
    return time.strftime(form, time.localtime(at))


@contextmanager
def gateway_logging(state_dir: Path) -> Iterator[None]:
    """To the terminal and to `state_dir`. Backends' lines are at debug level, for the file only."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    file, ours = SharedLog(state_dir), logging.getLogger("draftgate")
    writers = [
        _Writer(logging.INFO, _print),
        _Writer(logging.DEBUG, lambda entries: file.append(_dated(entries))),
    ]
    # uvicorn would complain of every reply that a client's leaving cut short.
    muted = logging.getLogger("uvicorn")
    before = ours.level, ours.propagate, muted.level
    for writer in writers:
        ours.addHandler(writer)
    ours.setLevel(logging.DEBUG)
    ours.propagate = False
    muted.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        ours.setLevel(before[0])
        ours.propagate = before[1]
        muted.setLevel(before[2])
        for writer in writers:
            ours.removeHandler(writer)
            writer.close()
