"""Tell a slow machine from a slow profile.

Drafting has little part in prefill. So where prefill and decode slow down together, the cause is
heat or a neighbour, which would slow any other profile too.
"""

import math

from draftgate.policy.speeds.prefill import MILD

NOTICEABLE = math.log(1.25)  # in log time; a prefill varies by less on its own
SHARED = 0.25  # of prefill's slowing that decode must show; heat slows it less than prefill
LEEWAY = 3.0  # standard deviations of decode time, which chance seldom exceeds
LONGEST = 128  # runs in a row, after which it is how the machine now is


class Slowdowns:
    def __init__(self) -> None:
        self._runs = 0  # in a row, with a slow prefill
        self._prefill = 0.0  # how slow the latest was
        self._leeway = math.inf  # used up by runs whose decode has not slowed with it

    def add(self, prefill: float | None, decode: float, spread: float) -> None:
        """Takes how much slower each was than expected, in the log, and decode's usual spread.

        `prefill` is None where too little was read to tell.
        """
        self._prefill = self._prefill if prefill is None else prefill
        if not NOTICEABLE < self._prefill < MILD:
            self._runs, self._leeway = 0, math.inf
            return
        self._runs += 1
        self._leeway = min(self._leeway, LEEWAY * spread) + decode - SHARED * self._prefill

    @property
    def is_under_way(self) -> bool:
        # One run alone may be slow for its own depth, and that must be learned.
        return 1 < self._runs <= LONGEST and self._leeway > 0

    @property
    def factor(self) -> float:
        """How many times as long every profile now takes."""
        return math.exp(self._prefill) if self.is_under_way else 1.0

    def explains(self, decode: float, spread: float) -> bool:
        return self.is_under_way and decode < self._prefill + LEEWAY * spread
