"""The file that a user's --log-file names.

Each server would truncate it at its start and then write over the others. So no server is given
the flag, and the gateway appends their output, in whole lines.
"""

import asyncio
import logging
from pathlib import Path

log = logging.getLogger(__name__)


class LogFile:
    """Appends one server's output to the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unfinished = bytearray()
        self._warned = False

    async def write(self, output: bytes) -> None:
        """Empty output is the end. A slow disk holds up the server, as its own file would."""
        lines, newline, rest = output.rpartition(b"\n")
        if newline or (self._unfinished and not output):
            whole, self._unfinished = self._unfinished + lines + b"\n", bytearray()
            await asyncio.to_thread(self._append, whole)
        self._unfinished += rest

    def _append(self, lines: bytearray) -> None:
        try:
            with self._path.open("ab") as file:  # opened anew, so that logrotate can move it
                file.write(lines)
        except OSError as error:
            if not self._warned:
                log.warning("--log-file %s cannot be written: %s.", self._path, error.strerror)
            self._warned = True
