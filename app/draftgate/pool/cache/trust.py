"""Whether hand-off works for a model: by a probe, then by the cache reuse that follows it."""

import math

from draftgate.state.probes import HandoffState, Moved

FIRST_RETRY = 600.0  # seconds after a miss; each further one doubles it
LAST_RETRY = 6 * 3600.0
MISSES_FORGIVEN = 2  # once it has been seen to work


class Trust:
    def __init__(self) -> None:
        self.state: HandoffState = "untested"
        self.probed = False
        self.steps_back = True  # a moved cache serves a prompt that leaves out its end
        self._misses = 0
        self._retry_at = 0.0

    @property
    def believed(self) -> bool:
        """Whether the policy may count on it."""
        return self.state != "unavailable"

    def worth_trying(self, now: float) -> bool:
        """A conversation that moves anyway may test it again: a disk does not stay full."""
        return self.believed or now >= self._retry_at

    def expect(self, moved: Moved) -> None:
        """What the architecture suggests, until a probe has shown it."""
        self.steps_back = moved is Moved.WHOLE
        self.state = "works" if moved is Moved.WHOLE else "unavailable"
        self._retry_at = math.inf if moved is Moved.CHANGED else 0.0

    def take_probe(self, moved: Moved) -> None:
        self.probed = True
        self.expect(moved)

    def break_down(self, now: float) -> None:
        """A backend died or stalled over it, which costs far more than any re-read."""
        self.probed, self.state = True, "unavailable"
        self._retry_at = max(self._retry_at, now + LAST_RETRY)

    def confirm(self) -> None:
        self.state, self._misses = "works", 0

    def miss(self, now: float) -> None:
        self._misses += 1
        if self.state != "works" or self._misses > MISSES_FORGIVEN:
            self.state = "unavailable"
            rest = min(LAST_RETRY, FIRST_RETRY * 2 ** min(10, self._misses - 1))
            self._retry_at = max(self._retry_at, now + rest)

    def judge(self, expected: int, without: int, reused: int, now: float) -> None:
        """`without` is what the backend would have reused anyway."""
        share = (reused - without) / max(1, expected - without)
        if share >= 0.5 and self.worth_trying(now):
            self.confirm()
        elif share < 0.1:
            self.miss(now)
