"""What a driver is asked to do: load one candidate, and replay a few requests on it."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from draftgate.search.candidates import Candidate
from draftgate.search.evidence import PATIENCE, Round
from draftgate.search.requests import Request

MOST_PATIENCE = 10.0  # times as long as the round's first candidate takes to read a prompt
LEAST_PATIENCE = 5.0  # seconds
VISIT_SECONDS = 300.0  # of decode, with speculation off
FEWEST_REQUESTS, MOST_REQUESTS = 4, 12
SHORTEST_ANSWER, LONGEST_ANSWER = 48, 256


@dataclass(frozen=True, slots=True)
class Replay:
    request: Hashable
    max_tokens: int
    cold: bool  # read the whole prompt, whatever is cached, so that prefill is timed
    limit_seconds: float | None  # give it up after this long


@dataclass(frozen=True, slots=True)
class Visit:
    candidate: Candidate
    replays: tuple[Replay, ...]
    new_process: bool  # one that is running may have seen these requests, which flatters n-grams


def visit_size(off_speed: float, seconds: float = VISIT_SECONDS) -> tuple[int, int]:
    """Requests, and the tokens of each answer, for `Search.resize`."""
    tokens = int(seconds * off_speed)
    answer = min(max(tokens // MOST_REQUESTS, SHORTEST_ANSWER), LONGEST_ANSWER)
    return min(max(tokens // answer, FEWEST_REQUESTS), MOST_REQUESTS), answer


def replays(
    round_: Round, requests: Iterable[tuple[int, Request]], max_tokens: int, reading: float
) -> Iterator[Replay]:
    """`requests` come with their places in the round."""
    begun = set()
    for place, request in requests:
        tokens, situation = min(request.answer, max_tokens), request.situation
        limit = _limit(round_, place, situation.context, tokens, reading)
        yield Replay(request.id, tokens, situation.conversation not in begun, limit)
        begun.add(situation.conversation)


def _limit(round_: Round, place: int, context: int, tokens: int, reading: float) -> float | None:
    paces = [run.pace for runs in round_.runs.values() if (run := runs.get(place))]
    if not paces:
        return None
    pace, read = min(paces), round_.read_pace(round_.reference.source) or 0.0
    # A slow reader can still win, until its prefill takes half as long as the others' decode.
    affordable = pace / (2 * reading) if reading else MOST_PATIENCE * read
    slowest = min(max(PATIENCE * read, affordable), MOST_PATIENCE * read)
    # The whole prompt may have to be read, where the turn before it has left no usable cache.
    return max(LEAST_PATIENCE, slowest * context + PATIENCE * tokens * pace)
