"""How long a slow attempt is left to run before it counts as collapsed."""

from dataclasses import dataclass

from draftgate.policy.types import Progress

REVIEW_SECONDS = 0.35  # about the soonest that a review comes
TRIAL_TOKENS = 24  # a collapse in decode shows in the time that its rival takes for so many
ALLOWANCE = 0.08  # of the answer; a drafter's speed varies that much along a text
WINDOW_TOKENS = 128  # speed is judged over one to two of these, so that a late collapse shows
# Times as slow as its rival that an answer must be: a drafter's usual spread, and more beside
# other streams, whose prefills stall it now and then.
MARGIN, CROWDED_MARGIN = 1.25, 1.8
# Times as long as its rival that a prefill may take. A sound drafter stays under twice. Until a
# prefill has been measured the rival's time is a guess, which a CPU would miss by far.
PREFILL_PATIENCE, UNMEASURED_PATIENCE = 3.0, 15.0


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


def looks_slow(tokens: int, seconds: float, rival_pace: float) -> bool:
    """A quick test that spares most attempts the full one."""
    return seconds >= TRIAL_TOKENS * rival_pace and seconds > MARGIN * rival_pace * tokens


def most_read(done: Progress) -> int:
    """The most prompt tokens that can have been computed by now."""
    if done.prefilled is None or done.batch is None:
        return max(1, done.to_prefill)
    return max(1, min(done.to_prefill, done.prefilled + done.batch))


def for_prefill(usual: float, measured: bool, others: int = 0) -> float:
    """Seconds after which a prefill counts as collapsed. It may be waiting for others' batches."""
    patience = PREFILL_PATIENCE if measured else UNMEASURED_PATIENCE
    return REVIEW_SECONDS / 2 + usual * patience * (1 + 2 * others)
