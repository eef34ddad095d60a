"""Timed requests to one server."""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any

import orjson

from draftgate import loose
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Extras
from draftgate.api.wire.chat import Chat, ChatAnswer
from draftgate.api.wire.meter import Meter
from draftgate.bench.tune.prompts import Messages
from draftgate.engine.client.text import tokenize, tokenize_on_vllm
from draftgate.engine.client.timings import ASK_LIVE_TIMINGS, ASK_PROGRESS
from draftgate.engine.client.upstream import Disconnected, Upstream, UpstreamError
from draftgate.engine.dialects import Dialect
from draftgate.policy.types import Observation

COUNT_TIMEOUT = 120.0
_WARM_UP = "Describe a walk along a river in autumn, from the old bridge down to the mill pond."


@dataclass(frozen=True, slots=True)
class Patience:
    """Seconds after which a run is hopeless, and is cut short."""

    prefill: float | None = None
    decode: float | None = None  # from the first token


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
        messages: Messages,
        tokens: int,
        temperature: float | None = None,
        patience: Patience = Patience(),
        expected_prompt: int = 0,
    ) -> Reply:
        """The answer may end early: forcing text past its end would flatter a drafter."""
        body: dict[str, Any] = {"model": self.model, "messages": messages, "max_tokens": tokens}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {} if temperature is None else {"temperature": temperature}
        body |= (
            {ASK_LIVE_TIMINGS: True, ASK_PROGRESS: True} if self.dialect.has_native_routes else {}
        )
        answer, meter, cut = (
            ChatAnswer(streamed=False),
            Meter(now := time.perf_counter(), now),
            False,
        )
        answer.start(meter, Extras(), None)
        try:
            async with asyncio.timeout(None) as timer:
                self._set(timer, answer, patience)
                await self._receive(body, answer, timer, patience)
        except TimeoutError:
            cut = self._is_hopeless(answer, patience)
            if not cut:
                raise UpstreamError("the server stopped answering") from None
        except (Disconnected, sse.BrokenStream):
            raise UpstreamError("the connection to the server broke") from None
        if answer.error:
            raise UpstreamError(f"the server reported: {_message(answer.error)}")
        if not (cut or answer.complete):
            raise UpstreamError("the answer broke off")
        meter.now, written = time.perf_counter(), answer.written()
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

    async def _receive(
        self, body: dict[str, Any], answer: ChatAnswer, timer: asyncio.Timeout, patience: Patience
    ) -> None:
        async with self.upstream.open("POST", Chat.path, orjson.dumps(body)) as reply:
            if reply.status != 200:
                cause = _message(_decoded(await reply.read()))
                raise UpstreamError(f"the server answered {reply.status}: {cause}")
            splitter = sse.FrameSplitter()
            async for chunk in reply.chunks():
                answer.meter.now = time.perf_counter()
                for frame in splitter.feed(chunk):
                    answer.take(frame)
                self._set(timer, answer, patience)

    def _set(self, timer: asyncio.Timeout, answer: ChatAnswer, patience: Patience) -> None:
        meter = answer.meter
        if meter.first_token is None:
            due = meter.began + min(patience.prefill or self.prefill_timeout, self.prefill_timeout)
        else:
            due = meter.last_token + self.stall_timeout
            if patience.decode and not answer.complete:
                due = min(due, meter.first_token + patience.decode)
        timer.reschedule(asyncio.get_running_loop().time() + due - time.perf_counter())

    def _is_hopeless(self, answer: ChatAnswer, patience: Patience) -> bool:
        """Whether the time that ran out was our patience, and not the limit for a hung server."""
        meter = answer.meter
        if meter.first_token is None:
            return patience.prefill is not None and patience.prefill < self.prefill_timeout
        if patience.decode is None or answer.complete:
            return False
        return meter.first_token + patience.decode < meter.last_token + self.stall_timeout


def _decoded(data: bytes) -> dict[str, Any]:
    try:
        return loose.mapping(orjson.loads(data))
    except orjson.JSONDecodeError:
        return {}


def _message(reply: dict[str, Any]) -> str:
    text = loose.text(loose.mapping(reply.get("error", reply)).get("message")) or "no reason given"
    return "".join(c if c.isprintable() else " " for c in text[:200])
