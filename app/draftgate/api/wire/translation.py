"""An answer that the backend writes as a chat completion, and the client gets in another API.

Only chat has timings, prefill progress, the toggle and continuations on every llama-server.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from draftgate import loose
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Answer
from draftgate.api.wire.chat import ChatAnswer
from draftgate.engine.client.conversion import REASONING, Conversion
from draftgate.engine.client.timings import timings_in

Event = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt: int  # the cached tokens included
    cached: int
    generated: int


class EventWriter(ABC):
    """Writes one answer in another API's events. Like llama-server, it closes all parts last."""

    def __init__(self, conversion: Conversion) -> None:
        self.conversion = conversion

    @abstractmethod
    def start(self, chunk: Event, usage: Usage) -> Iterator[Event]: ...

    @abstractmethod
    def thought(self, piece: str) -> Iterator[Event]: ...

    @abstractmethod
    def text(self, piece: str) -> Iterator[Event]: ...

    @abstractmethod
    def call(self, number: int, call_id: str, name: str, piece: str) -> Iterator[Event]:
        """The id and the name come with a call's first piece."""

    @abstractmethod
    def end(self, finish: str, usage: Usage, timings: Event | None) -> Iterator[Event]: ...


class Translated(ChatAnswer):
    relays_comments = False
    has_its_own_ending = True

    def __init__(self, target: Answer, writer: EventWriter) -> None:
        """`target` takes the writer's events as if a backend had sent them."""
        super().__init__(streamed=target.streamed)
        self._target = target
        self._writer = writer
        self._started = False
        self._totals: Event = {}

    def rewritten(self, body: bytes, reply: Event) -> bytes:
        choices = loose.mappings(reply.get("choices"))
        if not choices:
            raise sse.BrokenStream("its reply holds no answer")
        message, self._choice, self._totals = choices[0].get("message"), choices[0], reply
        self._frames(self._events(reply, loose.mapping(message)))
        self.closing()
        return sse.dump(self.whole())

    def whole(self) -> Event:
        return self._target.whole()

    def heartbeat(self) -> bytes:
        return self._target.heartbeat()

    def failure(self, error: Event) -> bytes:
        return self._target.failure(error)

    def closing(self) -> bytes:
        finish, timings = loose.text(self._choice.get("finish_reason")), timings_in(self._totals)
        start = self._frames(self._first_events(self._identity or self._totals))
        return start + self._frames(self._writer.end(finish, self._usage(), timings))

    def _done(self, frame: bytes) -> bytes:
        return self._release() + self.closing()

    def _backend_error(self, frame: bytes, error: Event) -> bytes:
        return self.failure(error)

    def _frame_for_client(self, frame: bytes, event: Event, changed: bool) -> bytes:
        if self.complete:
            self._totals |= event
        choices = loose.mappings(event.get("choices"))
        if not (choices and self.begun):
            return b""
        return self._frames(self._events(event, loose.mapping(choices[0].get("delta"))))

    def _first_events(self, chunk: Event) -> Iterator[Event]:
        """Put off until there is output, so that an attempt that fails sooner leaves no trace."""
        if not self._started:
            self._started = True
            yield from self._writer.start(chunk, self._usage())

    def _events(self, chunk: Event, delta: Event) -> Iterator[Event]:
        yield from self._first_events(chunk)
        if thought := loose.text(delta.get(REASONING)):
            yield from self._writer.thought(thought)
        if text := loose.text(delta.get("content")):
            yield from self._writer.text(text)
        for place, call in enumerate(loose.mappings(delta.get("tool_calls"))):
            function = loose.mapping(call.get("function"))
            yield from self._writer.call(
                loose.count(call.get("index", place)),
                loose.text(call.get("id")),
                loose.text(function.get("name")),
                loose.text(function.get("arguments")),
            )

    def _usage(self) -> Usage:
        seen, carried = self.meter.observation(), self.carried
        first = carried.first if carried else seen
        generated = (self.meter.generated or seen.generated) + (carried.tokens if carried else 0)
        return Usage(first.prompt_tokens + first.cached_tokens, first.cached_tokens, generated)

    def _frames(self, events: Iterator[Event]) -> bytes:
        return b"".join(map(self._target.take_event, events))
