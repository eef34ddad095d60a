"""Timed requests to one server."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import orjson

from draftgate import loose
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Extras
from draftgate.api.wire.chat import Chat, ChatAnswer
from draftgate.api.wire.meter import Meter
from draftgate.config.text import printable
from draftgate.engine.client.text import tokenize, tokenize_on_vllm
from draftgate.engine.client.timings import ASK_LIVE_TIMINGS, ASK_PROGRESS
from draftgate.engine.client.upstream import Disconnected, Upstream, UpstreamError
from draftgate.engine.dialects import Dialect
from draftgate.policy.types import Observation

COUNT_TIMEOUT = 120.0  # seconds
_WARM_UP = "Describe a walk along a river in autumn, from the old bridge down to the mill pond."


@dataclass(frozen=True, slots=True)
class Patience:
    """Seconds after which a run is hopeless, and is cut short."""

    prefill: float = math.inf
    decode: float = math.inf  # from the first token


@dataclass(slots=True)
class Reply:
    observation: Observation
    text: str
    answered: bool  # some of the text was not reasoning
    cut: bool
    began: float  # when its first and last tokens came
    ended: float

    def share_beside(self, other: "Reply") -> float:
        """How much of this answer was generated while the other was too."""
        overlap = min(self.ended, other.ended) - max(self.began, other.began)
        return max(overlap, 0) / (self.ended - self.began) if self.ended > self.began else 1.0


@dataclass(slots=True)
class Client:
    upstream: Upstream
    model: str
    dialect: Dialect
    prefill_timeout: float
    stall_timeout: float
    template_tokens: int = 0
    tokenizes: bool = True
    clock: Callable[[], float] = time.perf_counter

    async def warm_up(self) -> None:
        """Pay for the first request's one-off costs, and learn what the chat template adds."""
        try:
            words = await self.count(_WARM_UP)
        except UpstreamError as error:
            if error.status is None:
                raise
            self.tokenizes = False
            words = await self.count(_WARM_UP)
        seen = (await self.chat([{"role": "user", "content": _WARM_UP}], 8)).observation
        self.template_tokens = max(seen.prompt_tokens + seen.cached_tokens - words, 0)

    async def count(self, text: str) -> int:
        if not self.tokenizes:
            return len(text.encode()) // 3  # errs high, so that the prompt still fits
        if self.dialect.has_native_routes:
            tokens = await tokenize(self.upstream, text, timeout=COUNT_TIMEOUT)
        else:
            tokens = await tokenize_on_vllm(self.upstream, self.model, text, COUNT_TIMEOUT)
        if text and not tokens:
            raise UpstreamError("its tokenizer gave no tokens", 200)
        return len(tokens)

    async def chat(
        self,
        messages: list[dict[str, str]],
        tokens: int,
        temperature: float | None = None,
        patience: Patience = Patience(),
        expected_prompt: int = 0,
    ) -> Reply:
        """The answer may end early: forcing text past its end would flatter a drafter."""
        body: dict[str, Any] = {"model": self.model, "messages": messages, "max_tokens": tokens}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if temperature is not None:
            body["temperature"] = temperature
        if self.dialect.has_native_routes:
            body |= {ASK_LIVE_TIMINGS: True, ASK_PROGRESS: True}
        now = self.clock()
        answer, meter, cut = ChatAnswer(streamed=False), Meter(now, now), False
        answer.start(meter, Extras(), None)
        try:
            await self._receive(body, answer, patience)
        except TimeoutError:
            hopeless, hung = self._deadlines(answer, patience)
            if not (cut := hopeless < hung):
                raise UpstreamError("the server stopped answering") from None
        except (Disconnected, sse.BrokenStream):
            raise UpstreamError("the connection to the server broke") from None
        if answer.error:
            raise UpstreamError(f"the server reported: {_message(answer.error)}")
        if not (cut or answer.complete):
            raise UpstreamError("the answer broke off")
        meter.now, written = self.clock(), answer.written()
        # vLLM has its own name for the reasoning.
        reasoning = loose.text(answer.whole()["choices"][0]["message"].get("reasoning"))
        text = (written.reasoning or reasoning) + written.text
        if text and not (meter.timings or meter.generated):  # a chunk may hold several tokens
            meter.generated = await self.count(text)
        seen = replace(meter.observation(), finished=not cut, teaches=True)
        if not seen.prompt_tokens:  # with no word of it, the whole prompt bounds the speed
            seen.prompt_tokens = max(expected_prompt - seen.cached_tokens, 0)
        began = meter.first_token or 0.0
        return Reply(seen, text, bool(written.text), cut, began, meter.last_token)

    async def _receive(self, body: dict[str, Any], answer: ChatAnswer, patience: Patience) -> None:
        def seconds_left() -> float:
            return min(self._deadlines(answer, patience)) - self.clock()

        request = self.upstream.open("POST", Chat.path, orjson.dumps(body))
        async with asyncio.timeout(seconds_left()) as timer, request as reply:
            if reply.status != 200:
                cause = _message(_decoded(await reply.read()))
                raise UpstreamError(f"the server answered {reply.status}: {cause}")
            splitter = sse.FrameSplitter()
            async for chunk in reply.chunks():
                answer.meter.now = self.clock()
                for frame in splitter.feed(chunk):
                    answer.take(frame)
                timer.reschedule(asyncio.get_running_loop().time() + seconds_left())

    def _deadlines(self, answer: ChatAnswer, patience: Patience) -> tuple[float, float]:
        """When the run counts as hopeless, and when the server counts as hung."""
        meter = answer.meter
        if meter.first_token is None:
            return meter.began + patience.prefill, meter.began + self.prefill_timeout
        hopeless = math.inf if answer.complete else meter.first_token + patience.decode
        return hopeless, meter.last_token + self.stall_timeout


def _decoded(data: bytes) -> dict[str, Any]:
    try:
        return loose.mapping(orjson.loads(data))
    except orjson.JSONDecodeError:
        return {}


def _message(reply: dict[str, Any]) -> str:
    text = loose.text(loose.mapping(reply.get("error", reply)).get("message")) or "no reason given"
    return printable(text[:200])
