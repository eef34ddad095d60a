"""How long a pause must have lasted before idle work may begin.

The longer a pause has lasted, the less likely it is to end in the next minute.
"""

SECONDS_A_WAIT = 3.0  # each so many that a returning request would lose add one `idle_after`
MOST_FIRST_WAITS, MOST_WAITS = 7.0, 60.0
AFTER_AN_INTERRUPTION = 2.5  # times as long
MOST_INTERRUPTIONS = 16  # that are remembered


class Pacing:
    def __init__(self) -> None:
        self._interruptions = 0

    def interrupted(self) -> None:
        self._interruptions = min(self._interruptions + 1, MOST_INTERRUPTIONS)

    def round_ended(self) -> None:
        self._interruptions = max(0, self._interruptions - 1)

    def wait(self, idle_after: float, return_seconds: float) -> float:
        waits = min(return_seconds / SECONDS_A_WAIT, MOST_FIRST_WAITS)
        waits *= AFTER_AN_INTERRUPTION**self._interruptions
        return idle_after * (1 + min(waits, MOST_WAITS))
