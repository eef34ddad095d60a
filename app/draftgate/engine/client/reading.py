"""Have a server read a request's prompt, only so that it holds the cache."""

import asyncio
import re
from collections.abc import Mapping

import orjson

from draftgate.engine.client.prompt_cache import PAST_THE_PROMPT
from draftgate.engine.client.server import Server
from draftgate.engine.client.timings import ASK_PROGRESS, timings_at_the_end
from draftgate.engine.client.upstream import UpstreamError

_LIMITS = {"n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens"}
# A quote inside a JSON string is escaped, so no prompt or answer can match this.
_ERROR = re.compile(rb'^(data: \{"error"|error: |event: error)', re.MULTILINE)


async def read_prompt(
    server: Server, path: str, body: bytes, fields: Mapping[str, float], timeout: float
) -> int:
    """Returns the tokens generated, or 0 where it does not say. Raises UpstreamError.

    `body` has a limit on its answer, which is replaced. `timeout` is the longest silence.
    """
    request = orjson.loads(body)
    request |= dict.fromkeys(_LIMITS & request.keys(), PAST_THE_PROMPT)
    # With a report after each batch, the server soon notices that nobody listens any more.
    request |= {**fields, "stream": True, ASK_PROGRESS: True}
    stream = b""
    try:
        async with (
            asyncio.timeout(timeout) as silence,
            server.upstream.open("POST", path, orjson.dumps(request)) as reply,
        ):
            async for chunk in reply.chunks():
                stream += chunk
                if chunk.strip(b":\n"):  # a hung server sends comments too
                    silence.reschedule(asyncio.get_running_loop().time() + timeout)
    except TimeoutError:
        raise UpstreamError(f"{path} was silent for {timeout:.0f} s") from None
    if reply.status != 200 or _ERROR.search(stream):
        raise UpstreamError(f"{path} answered with an error", reply.status)
    return timings_at_the_end(stream).generated
