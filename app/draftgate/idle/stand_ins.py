"""The requests that are replayed until there is traffic, at a size that suits the machine."""

from collections.abc import Callable
from typing import Any

from draftgate.errors import DraftgateError
from draftgate.policy.types import Situation
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.searcher import Replayable
from draftgate.prompts.filler import Filler
from draftgate.prompts.stand_ins import stand_ins
from draftgate.search.requests import Request

# A stand-in is as large as can be read, and answered with speculation off, in about these seconds.
READING_SECONDS, SHALLOWEST, DEEPEST = 2.0, 256, 8192  # and tokens
ANSWER_SECONDS, SHORTEST, LONGEST = 1.5, 32, 256  # and tokens

AsRequest = Callable[[dict[str, Any]], Replayable]


def sizes_for(model: ServedModel, answer: int | None) -> tuple[int, int, float]:
    """The tokens of a prompt and of an answer, and the answer's seconds on `off` if known."""
    context, router = model.context or 2 * DEEPEST, model.router
    off_speed = router.baseline_speed(Situation(0, SHALLOWEST))
    usual = min(max(int(ANSWER_SECONDS * off_speed), SHORTEST), LONGEST) if off_speed else LONGEST
    reading = max(router.reading_seconds(model.command, DEEPEST), READING_SECONDS)
    depth = max(int(DEEPEST * READING_SECONDS / reading), SHALLOWEST)
    answer = min(answer or usual, context // 4)
    return min(depth, context // 2), answer, answer / off_speed if off_speed else 0.0


def write(as_request: AsRequest, depth: int, answer: int, seconds: float) -> list[Request]:
    """Blocks."""
    try:
        written = stand_ins(Filler.load(), depth, answer)
    except DraftgateError:  # the search then waits for traffic
        return []
    return [
        Request(as_request(s.body), s.situation, s.new_tokens, answer, 0, seconds) for s in written
    ]
