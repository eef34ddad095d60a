"""How long a slow attempt is left to run before it counts as collapsed."""

from dataclasses import dataclass

from draftgate.policy.types import Progress

REVIEW_SECONDS = 0.35  # about the soonest that a review comes
TRIAL_TOKENS = 24  # of its rival's, in which time a collapse in decode shows
ALLOWANCE = 0.08  # of the answer
WINDOW_TOKENS = 128  # speed is judged over one to two of these
MARGIN = 1.25  # how much slower than its rival an answer must be
CROWDED_MARGIN = 1.8  # others' prefills stall it now and then
TRIAL_MARGIN = 1.1
PREFILL_PATIENCE = 3.0  # times as long as a rival would take
UNMEASURED_PATIENCE = 15.0  # the same against a mere guess, which a CPU would miss by far


@dataclass(slots=True)
class Window:
    """The latest stretch of an answer, so that a collapse late in a long one shows."""

    start: tuple[int, float] = (1, 0.0)  # tokens and seconds
    middle: tuple[int, float] = (1, 0.0)

    def advance(self, progress: Progress, rival_pace: float) -> tuple[int, float]:
        now = progress.generated, progress.decode_seconds
        tokens, seconds = now[0] - self.middle[0], now[1] - self.middle[1]
        if tokens >= WINDOW_TOKENS / 4 and max(tokens, seconds / rival_pace) >= WINDOW_TOKENS:
            self.start, self.middle = self.middle, now
        return now[0] - self.start[0], now[1] - self.start[1]


def allowance(answer: float) -> float:
    """Tokens by which an attempt may fall behind. An answer's first few say little of the rest."""
    return max(TRIAL_TOKENS * 0.75, ALLOWANCE * answer)


def margin(trial: bool, others: int = 0) -> float:
    return CROWDED_MARGIN if others else TRIAL_MARGIN if trial else MARGIN


def looks_slow(tokens: int, seconds: float, rival_pace: float, trial: bool) -> bool:
    """A quick test that spares most attempts the full one."""
    return seconds >= TRIAL_TOKENS * rival_pace and seconds > margin(trial) * rival_pace * tokens


def most_read(done: Progress) -> int:
    """The most prompt tokens that can have been computed by now."""
    if done.prefilled is None or done.batch is None:
        return max(1, done.to_prefill)
    return max(1, min(done.to_prefill, done.prefilled + done.batch))


def for_prefill(usual: float, measured: bool, others: int = 0) -> float:
    """Seconds after which a prefill counts as collapsed. It may be waiting for others' batches."""
    patience = PREFILL_PATIENCE if measured else UNMEASURED_PATIENCE
    return REVIEW_SECONDS / 2 + usual * patience * (1 + 2 * others)
