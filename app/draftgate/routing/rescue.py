"""Whether a running attempt should move: a rescue, or the end of a trial."""

import math
from dataclasses import dataclass

from draftgate.routing.exploration import TRIAL_TOKENS
from draftgate.routing.knowledge import Knowledge
from draftgate.routing.pricing import Quote, Quotes
from draftgate.routing.swaps import Swaps
from draftgate.routing.types import Progress, Snapshot

MOST_MOVES = 3
WINDOW_TOKENS = 128  # speed is judged over one to two of these
MARGIN = 1.25  # how much slower than its rival an answer must be
CROWDED_MARGIN = 1.8  # others' prefills stall it now and then
TRIAL_MARGIN = 1.1
LONG_TRIAL = 96  # tokens, after which a trial that is only a little behind has shown enough
PREFILL_PATIENCE = 3.0
UNKNOWN_PREFILL = 30.0  # tokens a second: a slow CPU


@dataclass(slots=True)
class Window:
    """The latest stretch of an answer, so that a collapse late in a long one shows."""

    start: tuple[int, float] = (1, 0.0)  # tokens and seconds
    middle: tuple[int, float] = (1, 0.0)

    def advance(self, progress: Progress, rival_pace: float) -> tuple[int, float]:
        now = progress.generated, progress.decode_seconds
        if max(now[0] - self.middle[0], (now[1] - self.middle[1]) / rival_pace) >= WINDOW_TOKENS:
            self.start, self.middle = self.middle, now
        return now[0] - self.start[0], now[1] - self.start[1]


def remaining_tokens(usual: float, generated: int, max_tokens: int | None) -> float:
    """Lengths are heavy-tailed: an answer that has run long is likely to run longer."""
    remaining = max(0.85 * usual, 0.6 * generated)
    return remaining if max_tokens is None else min(remaining, max_tokens - generated)


def looks_slow(tokens: int, seconds: float, rival_pace: float, trial: bool) -> bool:
    """A quick test that spares most attempts the full one."""
    margin = TRIAL_MARGIN if trial else MARGIN
    return seconds >= TRIAL_TOKENS * rival_pace and seconds > margin * rival_pace * tokens


class Rescue:
    def __init__(self, knowledge: Knowledge, swaps: Swaps) -> None:
        self._knowledge, self._swaps = knowledge, swaps

    def from_decode(
        self,
        quotes: Quotes,
        own: Quote,
        rivals: list[Quote],
        snapshot: Snapshot,
        stretch: tuple[int, float],
        trial: bool,
    ) -> Quote | None:
        tokens, seconds = stretch
        model = own.record.decode
        # Tokens come in bursts, so the step under way is given credit.
        error = math.log(seconds / (tokens + (1 if model.baseline else 3))) - own.log_pace
        steps = max(tokens, seconds / min(rival.pace for rival in rivals))
        prior, noise = own.variance + model.noise, model.token_noise / steps
        if own.known and error * error < 6 * (prior + noise):
            error *= prior / (prior + noise)
        pace = math.exp(own.log_pace + error)
        margin = CROWDED_MARGIN if snapshot.running else TRIAL_MARGIN if trial else MARGIN
        chosen, most = None, 0.0
        for rival in rivals:
            rival_pace = rival.pace
            if own.known and not rival.record.profile.baseline:
                # Hard text slows other drafters too, and a busy device slows everything.
                rival_pace *= math.exp(min(0.3, max(0.0, error / 2)))
            if not rival.known:
                rival_pace = math.exp(rival.log_pace)
            behind = seconds / rival_pace - tokens
            if pace < margin * rival_pace or (behind < TRIAL_TOKENS / 2 and tokens < LONG_TRIAL):
                continue
            cost = self._moving(rival, snapshot)
            later = own.future - rival.future
            if pace > 2 * own.pace or not own.known:  # the outlook does not know of this yet
                later = max(later, min(1.0, quotes.prospect.turns) * cost)
            gain = quotes.tokens * (pace - rival_pace) + min(later, cost)
            if (net := gain - cost * (1.5 if rival.option.resident else 2.5)) > most:
                chosen, most = rival, net
        return chosen

    def from_prefill(
        self, quotes: Quotes, own: Quote, rivals: list[Quote], snapshot: Snapshot, done: Progress
    ) -> Quote | None:
        elapsed = done.prefill_seconds
        # With no progress reported, expect it to take as long again.
        left = elapsed
        if done.prefilled:
            left = elapsed * (done.to_prefill - done.prefilled) / done.prefilled
        chosen, most = None, 0.0
        for rival in rivals:
            cost = self._moving(rival, snapshot)
            if not self._knowledge.prefill.measured:
                cost += done.to_prefill / UNKNOWN_PREFILL
            patience = PREFILL_PATIENCE * (1 + snapshot.running)
            slower = max(0.0, quotes.tokens * (rival.pace - own.pace)) if own.known else 0.0
            if (net := left - patience * cost - slower) > most:
                chosen, most = rival, net
        return chosen

    def _moving(self, rival: Quote, snapshot: Snapshot) -> float:
        swap = 0.0 if rival.option.resident else self._swaps.cost(rival, snapshot)
        return rival.wait + rival.prefill + swap
