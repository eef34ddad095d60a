"""A small process that cleans up once the gateway is gone, however it went.

Run as a script with the gateway's private folder as its argument. It reads `+PID` and `-PID`
lines until its input closes, then kills the children still listed and removes the folder.
"""

import os
import shutil
import signal
import sys
from contextlib import suppress


def kill(pid: int, *, gently: bool = False) -> None:
    """End a child, and whatever it started if it was a wrapper script."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGTERM if gently else signal.SIGKILL)


def main(folder: str) -> None:
    if sys.platform != "win32" and os.fork():
        return  # leave the gateway's family, which may be killed as a whole
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children: set[int] = set()
    for line in sys.stdin:
        if line.startswith("+"):
            children.add(int(line[1:]))
        else:
            children.discard(int(line[1:]))
    for pid in children:
        kill(pid)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
