"""Have a server read a request's prompt, only so that it holds the cache."""

import asyncio
import re
from collections.abc import Mapping

import orjson

from draftgate.engine.client.prompt_cache import PAST_THE_PROMPT
from draftgate.engine.client.server import Server
from draftgate.engine.client.timings import ASK_PROGRESS
from draftgate.engine.client.upstream import UpstreamError

_LIMITS = {"n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens"}
# A quote inside a JSON string is escaped, so no prompt or answer can match these.
_GENERATED = re.compile(rb'"predicted_n": ?(\d+)')
_ERROR = re.compile(rb'^(data: \{"error"|error: |event: error)', re.MULTILINE)


async def read_prompt(
    server: Server, path: str, body: bytes, fields: Mapping[str, float], timeout: float
) -> int:
    """Returns the tokens generated, or 0 where it does not say. Raises UpstreamError.

    `body` has a limit on its answer, which is replaced.
    """
    request = orjson.loads(body)
    request |= dict.fromkeys(_LIMITS & request.keys(), PAST_THE_PROMPT)
    # With a report after each batch, the server soon notices that nobody listens any more.
    request |= {**fields, "stream": True, ASK_PROGRESS: True}
    try:
        async with (
            asyncio.timeout(timeout),
            server.upstream.open("POST", path, orjson.dumps(request)) as reply,
        ):
            stream = await reply.read()
    except TimeoutError:
        raise UpstreamError(f"{path} did not answer within {timeout:.0f} s") from None
    if reply.status != 200 or _ERROR.search(stream):
        raise UpstreamError(f"{path} answered with an error", reply.status)
    return int([0, *_GENERATED.findall(stream)][-1])
