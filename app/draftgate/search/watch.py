"""Whether live traffic still agrees with what the replays showed."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

from draftgate.search import requests
from draftgate.search.evidence import Round, Run
from draftgate.search.requests import Request

CHANGED_SHARE = 0.5  # of the traffic
WHOLLY_CHANGED = 0.9  # the same, while rounds to come will cover a smaller change
CONTRADICTION = 1.8  # the winner's live time a token, over that of its replays
LIVE_RUNS = 24
FIRST_REST, LONGEST_REST = 8, 512  # requests between starts; each rest is twice the last


class Watch:
    def __init__(self) -> None:
        self.served = 0  # requests since the search started
        self.rest = FIRST_REST
        self._paces: deque[float] = deque(maxlen=LIVE_RUNS)

    def saw(self, run: Run, on_winner: bool) -> None:
        # Traffic that the router keeps off the winner speaks against it too.
        self._paces.append(run.pace if on_winner else math.inf)

    def forget_the_winner(self) -> None:
        self._paces.clear()

    def rest_longer(self) -> None:
        self.resume(self.served, 2 * self.rest)

    def resume(self, served: int, rest: int) -> None:
        self.served, self.rest = served, min(max(FIRST_REST, rest), LONGEST_REST)

    @property
    def is_resting(self) -> bool:
        return self.served < self.rest

    def contradicts(self, replays: Sequence[Run]) -> bool:
        if not replays or len(self._paces) < LIVE_RUNS:
            return False
        return median(self._paces) > CONTRADICTION * median([run.pace for run in replays])

    def has_changed(
        self, rounds: Sequence[Round], traffic: Sequence[Request], has_ended: bool
    ) -> bool:
        if len(traffic) < self.rest / 4:  # after a restart, too few to tell
            return False
        measured = [kind for round_ in rounds for kind in round_.kinds]
        distance = requests.distance(measured, [request.kind for request in traffic])
        return distance > (CHANGED_SHARE if has_ended else WHOLLY_CHANGED)
