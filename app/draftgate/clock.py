"""The gateway's time. It is the system's, unless a test has given another.

The event loop's own clock will not do: uvloop's counts whole milliseconds, and stands still while
callbacks run.
"""

import time
from contextvars import ContextVar
from typing import Protocol


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def time(self) -> float: ...


given: ContextVar[Clock] = ContextVar("clock", default=time)


def now() -> float:
    """Seconds, from no particular start."""
    return given.get().monotonic()


def unix_time() -> float:
    """For what has to outlast a restart."""
    return given.get().time()
