"""Timed requests to one server."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any

import httpx
import orjson

from draftgate import loose
from draftgate.bench.tune.prompts import Messages
from draftgate.engine.timings import read_timings
from draftgate.engine.upstream import Upstream, UpstreamError
from draftgate.routing.types import Observation

_WARM_UP = "Describe a walk along a river in autumn, from the old bridge down to the mill pond."
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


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
class _Stream:
    """What has arrived so far."""

    sent: float = field(default_factory=time.perf_counter)
    first: float | None = None
    last: float = 0.0
    pieces: list[str] = field(default_factory=list)
    answered: bool = False
    ended: bool = False
    timings: dict[str, Any] = field(default_factory=dict)
    usage: dict[str, Any] = field(default_factory=dict)
    progress: dict[str, Any] = field(default_factory=dict)
    speculation: dict[str, Any] = field(default_factory=dict)

    def add(self, chunk: dict[str, Any]) -> None:
        if chunk.get("error"):
            raise UpstreamError(f"the server reported: {_message(chunk)}")
        choice = next(iter(loose.mappings(chunk.get("choices"))), {})
        delta = loose.mapping(choice.get("delta"))
        if text := next(filter(None, (loose.text(delta.get(key)) for key in _TEXT_FIELDS)), ""):
            self.last = time.perf_counter()
            self.first = self.first or self.last
            self.pieces.append(text)
            self.answered |= bool(delta.get("content"))
        self.ended |= bool(choice.get("finish_reason"))
        self.usage = loose.mapping(chunk.get("usage")) or self.usage
        metrics = loose.mapping(chunk.get("metrics"))
        self.speculation = loose.mapping(metrics.get("speculative_decoding")) or self.speculation
        if progress := loose.mapping(chunk.get("prompt_progress")):
            self.progress = progress  # its timings are the previous request's
        elif self.first or self.ended:
            self.timings = loose.mapping(chunk.get("timings")) or self.timings

    def observation(self, expected_prompt: int) -> Observation:
        """By the server's clock where it has one, as the gateway's own figures are."""
        if self.timings:
            return read_timings(self.timings)
        if self.first is None:
            cached = loose.count(self.progress.get("cache"))
            # With no word of progress, the whole prompt in this time is an upper bound on speed.
            read = loose.count(self.progress.get("processed")) - cached
            seconds = loose.amount(self.progress.get("time_ms")) / 1000
            if read <= 0 or not seconds:
                read, seconds = expected_prompt - cached, time.perf_counter() - self.sent
            return Observation(max(read, 0), cached, seconds)
        details = loose.mapping(self.usage.get("prompt_tokens_details"))
        cached = loose.count(details.get("cached_tokens"))
        prompt = loose.count(self.usage.get("prompt_tokens")) or expected_prompt
        return Observation(
            prompt_tokens=max(prompt - cached, 0),
            cached_tokens=cached,
            prefill_seconds=self.first - self.sent,
            generated=loose.count(self.usage.get("completion_tokens")),
            decode_seconds=self.last - self.first,
            drafted=loose.count(self.speculation.get("num_draft_tokens")),
            accepted=loose.count(self.speculation.get("num_accepted_draft_tokens")),
        )


@dataclass(slots=True)
class Client:
    upstream: Upstream
    model: str
    is_llama: bool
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
        body = {"content": text} if self.is_llama else {"model": self.model, "prompt": text}
        tokens = loose.mapping(await self.upstream.post("/tokenize", body, 120)).get("tokens")
        if not isinstance(tokens, list) or (text and not tokens):
            raise UpstreamError("/tokenize gave no tokens", 200)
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
        body |= {"timings_per_token": True, "return_progress": True} if self.is_llama else {}
        stream, cut = _Stream(), False
        try:
            async with asyncio.timeout(None) as timer:
                self._set(timer, stream, patience)
                await self._receive(body, stream, timer, patience)
        except TimeoutError:
            cut = self._is_hopeless(stream, patience)
            if not cut:
                raise UpstreamError("the server stopped answering") from None
        except httpx.HTTPError:
            raise UpstreamError("the connection to the server broke") from None
        if not (cut or stream.ended):
            raise UpstreamError("the answer broke off")
        text = "".join(stream.pieces)
        seen = replace(stream.observation(expected_prompt), finished=not cut)
        if text and not seen.generated:  # a chunk may hold several tokens
            seen = replace(seen, generated=await self.count(text))
        return Reply(seen, text, stream.answered, cut, stream.first or 0.0, stream.last)

    async def _receive(
        self, body: dict[str, Any], stream: _Stream, timer: asyncio.Timeout, patience: Patience
    ) -> None:
        path = "/v1/chat/completions"
        response = await self.upstream.open("POST", path, orjson.dumps(body))
        try:
            if not response.is_success:
                cause = _message(_decoded(await response.aread()))
                raise UpstreamError(f"the server answered {response.status_code}: {cause}")
            async for chunk in _chunks(response):
                stream.add(chunk)
                self._set(timer, stream, patience)
        finally:
            await response.aclose()

    def _set(self, timer: asyncio.Timeout, stream: _Stream, patience: Patience) -> None:
        if stream.first is None:
            due = stream.sent + min(patience.prefill or self.prefill_timeout, self.prefill_timeout)
        else:
            due = stream.last + self.stall_timeout
            if patience.decode and not stream.ended:
                due = min(due, stream.first + patience.decode)
        timer.reschedule(asyncio.get_running_loop().time() + due - time.perf_counter())

    def _is_hopeless(self, stream: _Stream, patience: Patience) -> bool:
        """Whether the time that ran out was our patience, and not the limit for a hung server."""
        if stream.first is None:
            return patience.prefill is not None and patience.prefill < self.prefill_timeout
        if patience.decode is None or stream.ended:
            return False
        return stream.first + patience.decode < stream.last + self.stall_timeout


async def _chunks(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    # Not aiter_lines, which also splits at the line separators that JSON strings may hold.
    rest = b""
    async for data in response.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield _decoded(line[5:])


def _decoded(data: bytes) -> dict[str, Any]:
    try:
        return loose.mapping(orjson.loads(data))
    except orjson.JSONDecodeError:
        return {}


def _message(reply: dict[str, Any]) -> str:
    text = loose.text(loose.mapping(reply.get("error", reply)).get("message")) or "no reason given"
    return "".join(c if c.isprintable() else " " for c in text[:200])
