"""Whether hand-off works for a model, judged by the cache reuse that follows it."""

from typing import Literal

FIRST_RETRY = 600.0
LAST_RETRY = 6 * 3600.0
MISSES_FORGIVEN = 2  # once it has been seen to work


class Trust:
    def __init__(self) -> None:
        self.state: Literal["untested", "works", "unavailable"] = "untested"
        self._misses = 0
        self._retry_at = 0.0

    @property
    def believed(self) -> bool:
        """Whether the policy may count on it."""
        return self.state != "unavailable"

    def worth_trying(self, now: float) -> bool:
        """A conversation that moves anyway may test it again: a disk does not stay full."""
        return self.believed or now >= self._retry_at

    def doubt(self) -> None:
        if self.state == "untested":
            self.state = "unavailable"

    def confirm(self) -> None:
        self.state, self._misses = "works", 0

    def miss(self, now: float) -> None:
        self._misses += 1
        if self.state != "works" or self._misses > MISSES_FORGIVEN:
            self.state = "unavailable"
            self._retry_at = now + min(LAST_RETRY, FIRST_RETRY * 2 ** min(10, self._misses - 1))

    def judge(self, expected: int, without: int, reused: int, now: float) -> None:
        """`without` is what the backend would have reused anyway."""
        share = (reused - without) / max(1, expected - without)
        if share >= 0.5:
            self.confirm()
        elif share < 0.1:
            self.miss(now)
