"""One response as the client sees it, put together from the streams of its attempts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from draftgate.api.wire import sse
from draftgate.api.wire.meter import Meter
from draftgate.routing.types import Observation


@dataclass(frozen=True, slots=True)
class Extras:
    """What the gateway asked the backend for, and the client did not."""

    progress: bool = False
    usage: bool = False


@dataclass(frozen=True, slots=True)
class Carried:
    """The part of an answer that earlier attempts wrote."""

    tokens: int
    first: Observation  # the attempt that read the prompt
    decode_seconds: float


@dataclass(frozen=True, slots=True)
class Partial:
    text: str
    reasoning: str = ""  # came before the text


class Answer(ABC):
    # Some servers give no `finish_reason`, or fewer choices than were asked for.
    ends_with_done: ClassVar[bool] = False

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

    def start(self, meter: Meter, extras: Extras, carried: Carried | None) -> None:
        self.meter, self.extras, self.carried = meter, extras, carried

    def take(self, frame: bytes) -> bytes:
        """What a streaming client gets for one of the backend's frames. Raises BrokenStream."""
        data = sse.data_of(frame)
        if data is None:
            return frame
        if data == b"[DONE]":
            if not (self.complete or (self.ends_with_done and self.streamed and self.begun)):
                raise sse.BrokenStream("its stream ended before the answer did")
            self.complete = self.ended = True
            return frame
        event = sse.parse(data)
        if event.get("error"):
            error = event["error"]
            self.error = error if isinstance(error, dict) else {"message": str(error)}
            self.ended = True
            return self._backend_error(frame, self.error)
        return self._take(frame, event)

    @property
    def is_continuable(self) -> bool:
        """False once it holds a tool call, which no backend would go on from."""
        return False

    def partial(self) -> Partial | None:
        """The answer so far, if another backend could go on from it."""
        return None

    def closing(self) -> bytes:
        """What is still owed to a client whose complete answer lost its last frame."""
        return b""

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
