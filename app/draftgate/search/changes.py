"""Whether live traffic has changed enough to ask for new replays. It never picks a config."""

from collections import deque
from collections.abc import Collection
from statistics import median

from draftgate.search.requests import Request, without_body
from draftgate.state.search import Kind

LATEST = 12  # requests that are set against those before them
EARLIER = 36  # requests
LONGEST_REST = 384  # requests
PACE_CHANGE = 1.4  # times as fast or as slow; conversations differ by less


class Changes:
    def __init__(self) -> None:
        self._requests: deque[tuple[Request, bool]] = deque(maxlen=EARLIER + LATEST)
        self._rest = LATEST  # requests
        self._resting = 0

    def add(self, request: Request, *, on_winner: bool) -> None:
        self._requests.append((without_body(request), on_winner))
        self._resting -= 1

    def rest(self) -> None:
        """It has been heeded. While the winner stays the same, each rest is twice the last."""
        self._requests.clear()
        self._resting, self._rest = self._rest, min(2 * self._rest, LONGEST_REST)

    @property
    def is_resting(self) -> bool:
        return self._resting > 0

    def has_left_the_winner(self) -> bool:
        """Whether most of the latest requests ran elsewhere, as they do after a collapse."""
        return 2 * sum([not on_winner for _, on_winner in self._latest()]) > LATEST

    def has_new_kinds(self, replayed: Collection[Kind]) -> bool:
        return 2 * sum([request.kind not in replayed for request, _ in self._latest()]) > LATEST

    def has_new_pace(self) -> bool:
        paces = [request.pace for request, on_winner in self._requests if on_winner]
        if len(paces) < LATEST:
            return False
        count = min(LATEST, len(paces) // 2)
        slower, faster = sorted([median(paces[:-count]), median(paces[-count:])], reverse=True)
        return slower > PACE_CHANGE * faster

    def _latest(self) -> list[tuple[Request, bool]]:
        return list(self._requests)[-LATEST:]
