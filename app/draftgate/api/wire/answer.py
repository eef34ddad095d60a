"""One response as the client sees it, put together from the streams of its attempts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from draftgate.api.wire import sse
from draftgate.api.wire.meter import Meter
from draftgate.engine.client.refusals import is_crowded
from draftgate.policy.types import Observation


@dataclass(frozen=True, slots=True)
class Extras:
    """What the gateway asked the backend for, and the client did not."""

    progress: bool = False
    usage: bool = False
    live_timings: bool = False


@dataclass(frozen=True, slots=True)
class Carried:
    """The part of an answer that earlier attempts wrote."""

    tokens: int
    first: Observation  # the attempt that read the prompt
    so_far: Observation  # all of them, added up


@dataclass(frozen=True, slots=True)
class Partial:
    text: str
    reasoning: str = ""  # came before the text


class Crowded(sse.BrokenStream):
    """The server ended every running answer, as together they filled its KV cache."""


class Answer(ABC):
    # Some servers give no `finish_reason`, or fewer choices than were asked for.
    ends_with_done: ClassVar[bool] = False
    # Agents take no comment for a sign of life, and one would put off the heartbeat that they do.
    relays_comments: ClassVar[bool] = True
    # The client needs `closing` even after a backend's stream that ended well.
    has_its_own_ending: ClassVar[bool] = False

    def __init__(self, *, streamed: bool, choices: int = 1) -> None:
        self.streamed = streamed  # to the client; otherwise it is rebuilt as a whole
        self.choices = choices
        self.meter = Meter(0.0, 0.0)
        self.extras = Extras()
        self.carried: Carried | None = None
        self.id: object = None
        self.begun = False  # some of the answer itself exists, so it cannot simply start again
        self.complete = False  # all of it has come
        self.ended = False  # and the stream has nothing more to say
        self.error: dict[str, Any] | None = None  # the backend's own, which ended its stream
        self.retries_when_crowded = False
        self.echoed: dict[str, Any] = {}
        self.limit: int | None = None  # in tokens; a backend may not say that it cut the answer
        self.hold_seconds = 0.0  # for which tool calls are kept from a streaming client

    def start(self, meter: Meter, extras: Extras, carried: Carried | None) -> None:
        self.meter, self.extras, self.carried = meter, extras, carried

    def take(self, frame: bytes) -> bytes:
        """What a streaming client gets for one of the backend's frames. Raises BrokenStream."""
        data = sse.data_of(frame)
        if data is None:
            return frame if self.relays_comments else b""
        if data == b"[DONE]":
            if not (self.complete or (self.ends_with_done and self.streamed and self.begun)):
                raise sse.BrokenStream("its stream ended before the answer did")
            self.complete = self.ended = True
            return self._done(frame)
        event = sse.parse(data)
        if event.get("error"):
            error = event["error"]
            return self._fail(frame, error if isinstance(error, dict) else {"message": str(error)})
        return self._take(frame, event)

    def take_event(self, event: dict[str, Any]) -> bytes:
        """As `take`, for an event that the gateway has written itself."""
        return self._take(sse.named_frame(event) if self.streamed else b"", event)

    def rewritten(self, body: bytes, reply: dict[str, Any]) -> bytes:
        """What the client gets for a reply that was not streamed. Raises BrokenStream."""
        return body

    @property
    def is_continuable(self) -> bool:
        """False once it holds a tool call, which no backend would go on from."""
        return False

    def partial(self) -> Partial | None:
        """The answer so far, if another backend could go on from it."""
        return None

    def drop_held_calls(self) -> None:  # noqa: B027
        """Go back to what the client has seen, so that another attempt can write them anew."""

    def closing(self) -> bytes:
        """The last frame, for a complete answer whose stream broke just before it."""
        return b""

    def _done(self, frame: bytes) -> bytes:
        return frame

    def _fail(self, frame: bytes, error: dict[str, Any]) -> bytes:
        if self.retries_when_crowded and is_crowded(error):
            raise Crowded
        self.error, self.ended = error, True
        return self._backend_error(frame, error)

    def _backend_error(self, frame: bytes, error: dict[str, Any]) -> bytes:
        return frame

    @abstractmethod
    def _take(self, frame: bytes, event: dict[str, Any]) -> bytes: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """The reply that the backend would have sent without streaming."""

    @abstractmethod
    def heartbeat(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: dict[str, Any]) -> bytes:
        """The frame that ends a broken stream. `error` is in OpenAI's shape."""
