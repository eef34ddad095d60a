"""A request sent again on the gateway's own account. Its answer is timed and thrown away."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import orjson

from draftgate.api.call import Call, read_call
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Answer, Extras
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.meter import Meter
from draftgate.engine.client.server import Server
from draftgate.engine.client.timings import ASK_LIVE_TIMINGS
from draftgate.engine.client.upstream import UpstreamError
from draftgate.policy.types import Observation
from draftgate.pool.cache.caches import Recall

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

    def recall(self) -> Recall:
        return self.call.recall()

    async def send(
        self,
        server: Server,
        fields: Mapping[str, float],
        max_tokens: int,
        *,
        cold: bool,
        seconds: float,
    ) -> Observation | None:
        call = self.call.form_for(server.dialect, toggled=True)  # only chat tells of drafts
        # A stream, since the server notices at once that nobody reads it.
        changes: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
        changes |= {**fields, **call.limited_to(min(max_tokens, call.max_tokens or max_tokens))}
        body = {"seed": SEED, **orjson.loads(call.encoded), ASK_LIVE_TIMINGS: True}
        request = call.encode(changes, orjson.dumps(body | {"cache_prompt": not cold}))
        answer, meter = call.codec.answer(streamed=True), Meter(now := time.monotonic(), now)
        answer.start(meter, Extras(), None)
        try:
            async with asyncio.timeout(seconds) as patience:
                await _receive(server, call.codec.path, request, answer)
        except TimeoutError:
            if not patience.expired():
                raise UpstreamError("it stopped in the middle of an answer") from None
            meter.now = time.monotonic()
            return replace(meter.observation(), finished=False)
        except sse.BrokenStream as error:
            raise UpstreamError(str(error)) from None
        return meter.observation() if answer.complete and not answer.error else None


async def _receive(server: Server, path: str, request: bytes, answer: Answer) -> None:
    async with (
        server.upstream.open("POST", path, request) as reply,
        asyncio.timeout(None) as stall,
    ):
        if reply.status != 200:
            return
        splitter = sse.FrameSplitter()
        async for chunk in reply.chunks():
            answer.meter.now = time.monotonic()
            for frame in splitter.feed(chunk):
                answer.take(frame)
            if answer.meter.first_token is not None:
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
        if not (answer.complete or answer.error):
            raise UpstreamError("its answer broke off")
