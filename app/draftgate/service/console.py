"""Log lines, written by a thread of their own: a full pipe must not stall the event loop."""

import io
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

BACKLOG = 10_000  # lines; the oldest are dropped while nobody reads
FLUSH_EVERY = 0.05
_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}


class _Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[tuple[float, str]] = deque(maxlen=BACKLOG)
        self._pending = threading.Event()
        self._closing = False
        self._writer = threading.Thread(target=self._write, name="console", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(
            (record.created, _PREFIXES.get(record.levelno, "") + record.getMessage())
        )
        if not self._pending.is_set():
            self._pending.set()

    def close(self) -> None:
        self._closing = True
        self._pending.set()
        self._writer.join(timeout=1)
        super().close()

    def _write(self) -> None:
        while self._lines or not self._closing:
            self._pending.wait()
            if not self._closing:
                self._pending.clear()
            entries = [self._lines.popleft() for _ in range(len(self._lines))]
            text = "".join(
                f"{time.strftime('%X', time.localtime(t))} {line}\n" for t, line in entries
            )
            with suppress(OSError, ValueError):
                sys.stdout.write(text)
                sys.stdout.flush()
            time.sleep(0 if self._closing else FLUSH_EVERY)


@contextmanager
def console_logging() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console, ours = _Console(), logging.getLogger("draftgate")
    # uvicorn would complain of every reply that a client's leaving cut short.
    muted = logging.getLogger("uvicorn")
    before = ours.level, ours.propagate, muted.level
    ours.addHandler(console)
    ours.setLevel(logging.INFO)
    ours.propagate = False
    muted.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        ours.removeHandler(console)
        ours.setLevel(before[0])
        ours.propagate = before[1]
        muted.setLevel(before[2])
        console.close()
