"""A request sent again on the gateway's own account. Its answer is timed and thrown away."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import orjson

from draftgate import clock, loose
from draftgate.api.call import Call, read_call
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Answer, Extras
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.meter import Meter
from draftgate.engine.client.server import Server
from draftgate.engine.client.timings import ASK_LIVE_TIMINGS, ASK_PROGRESS
from draftgate.engine.client.upstream import UpstreamError
from draftgate.policy.types import Observation
from draftgate.search.jobs import Replay

STALL_SECONDS = 60.0
SEED = 1  # the same for every config, which takes some of the noise out of sampled text


@dataclass(frozen=True, slots=True)
class Replayed:
    call: Call

    @classmethod
    def of_chat(cls, body: dict[str, Any]) -> "Replayed":
        return cls(read_call(Chat(), dict(body), {})[0])

    @property
    def size(self) -> int:
        return len(self.call.encoded)

    def plain_body(self, server: Server) -> dict[str, Any]:
        body: dict[str, Any] = orjson.loads(self._form_for(server).encoded)
        return body

    async def send(
        self, server: Server, fields: Mapping[str, float], replay: Replay
    ) -> Observation | None:
        call = self._form_for(server)
        # A stream, since the server notices at once that nobody reads it.
        changes: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
        changes |= {ASK_LIVE_TIMINGS: True, ASK_PROGRESS: True, **fields}
        body = {"seed": SEED, **orjson.loads(call.encoded), "cache_prompt": not replay.cold}
        request = call.encode(changes | call.limited_to(replay.max_tokens), orjson.dumps(body))
        answer, meter = call.codec.answer(streamed=True), Meter(now := clock.now(), now)
        answer.start(meter, Extras(), None)
        try:
            async with asyncio.timeout(replay.prefill_limit) as limit:
                await _receive(server, call.codec.path, request, answer, limit, replay.decode_limit)
        except TimeoutError:
            if not limit.expired():
                raise UpstreamError("it stopped in the middle of an answer") from None
            meter.now = clock.now()
            return replace(meter.observation(), finished=False)
        except sse.BrokenStream as error:
            raise UpstreamError(str(error)) from None
        return meter.observation() if answer.complete and not answer.error else None

    async def breaks_a_call(
        self, server: Server, fields: Mapping[str, float], max_tokens: int, timeout: float
    ) -> bool:
        body = {**self.plain_body(server), **fields, "temperature": 0, "max_tokens": max_tokens}
        try:
            reply = await server.upstream.post(Chat().path, body, timeout)
        except UpstreamError as error:
            if error.status is None:
                raise
            return error.status >= 500  # so the server answers a call that it cannot parse
        return any(map(_has_a_broken_call, loose.mappings(loose.mapping(reply).get("choices"))))

    def _form_for(self, server: Server) -> Call:
        return self.call.form_for(server.dialect, toggled=True)  # only chat tells of drafts


def _has_a_broken_call(choice: dict[str, Any]) -> bool:
    calls = loose.mappings(loose.mapping(choice.get("message")).get("tool_calls"))
    try:
        for call in calls:
            orjson.loads(loose.text(loose.mapping(call.get("function")).get("arguments")) or "{}")
    except orjson.JSONDecodeError:
        return choice.get("finish_reason") != "length"
    return False


async def _receive(
    server: Server,
    path: str,
    request: bytes,
    answer: Answer,
    limit: asyncio.Timeout,
    decode_seconds: float | None,
) -> None:
    """`limit` is the prefill's, and becomes the decode's at the first token."""
    async with (
        server.upstream.open("POST", path, request) as reply,
        asyncio.timeout(None) as stall,
    ):
        if reply.status != 200:
            return
        splitter = sse.FrameSplitter()
        async for chunk in reply.chunks():
            answer.meter.now = clock.now()
            for frame in splitter.feed(chunk):
                answer.take(frame)
            if answer.meter.first_token is not None:
                now = asyncio.get_running_loop().time()
                if stall.when() is None:
                    limit.reschedule(decode_seconds and now + decode_seconds)
                stall.reschedule(now + STALL_SECONDS)
        if not (answer.complete or answer.error):
            raise UpstreamError("its answer broke off")
