"""Have a candidate answer some requests, and see whether `off` could have said the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftgate.engine.client.greedy import Greedy
from draftgate.engine.client.prompt_cache import PAST_THE_PROMPT
from draftgate.engine.client.upstream import UpstreamError
from draftgate.pool.models.searcher import Replayable
from draftgate.search import answers


@dataclass(frozen=True, slots=True)
class Written:
    """What a candidate made of one request."""

    request: Replayable
    tokens: list[int]
    call_limit: int  # tokens in which it could make a tool call; 0 where it has no tools
    broke_a_call: bool


async def write(on: Greedy, request: Replayable, answer: int, *, has_tools: bool) -> Written | None:
    """None where the request has no prompt that can be given as tokens."""
    if not (prompt := await on.prompt_of(request.plain_body(on.server))):
        return None
    tokens, _ = await on.write(prompt, min(answer, answers.CHECKED_TOKENS))
    if len(tokens) < PAST_THE_PROMPT:
        return None
    limit = 2 * answer * has_tools
    broke = bool(limit) and await request.breaks_a_call(on.server, on.fields, limit, on.timeout)
    return Written(request, tokens, limit, broke)


async def faults_of(written: Sequence[Written], off: Greedy) -> list[str]:
    faults = []
    for each in written:
        if (place := await _first_wrong_token(each, off)) is not None:
            faults.append(
                f"its answers differ from off's: token {place + 1} of one was no near-tie there"
            )
        elif each.broke_a_call:
            settings = off.server, off.fields, each.call_limit, off.timeout
            if not await each.request.breaks_a_call(*settings):
                faults.append("it broke a tool call that off made whole")
    return faults


async def _first_wrong_token(written: Written, off: Greedy) -> int | None:
    prompt = await off.prompt_of(written.request.plain_body(off.server))
    own, place, differences = written.tokens, 0, 0
    while place < len(own) and differences < answers.MOST_DIFFERENCES:
        count = min(answers.STRETCH, len(own) - place)
        theirs, ranks = await off.write(prompt + own[:place], count, answers.RANKS)
        shared = answers.shared_length(own[place:], theirs)
        place += shared
        if shared == count or place == len(own):
            continue
        if shared >= len(ranks):
            shared, (_, ranks) = 0, await off.write(prompt + own[:place], 1, answers.RANKS)
        if not (ranks and (likeliest := ranks[shared])):
            raise UpstreamError("it gives no probabilities", 200)
        if not answers.is_near_tie(await off.name_in(likeliest, own[place]), likeliest):
            return place
        place, differences = place + 1, differences + 1
    return None
