"""The streams of chat and completions, which differ only in what a choice holds."""

from abc import abstractmethod
from typing import Any

from draftgate import loose
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Answer, Carried, Extras, Partial
from draftgate.api.wire.meter import Meter
from draftgate.engine.client.timings import PROGRESS, TIMINGS, joined_timings

_IDENTITY = ("id", "created", "model", "system_fingerprint")


class ChoicesAnswer(Answer):
    ends_with_done = True

    def __init__(self, *, streamed: bool, choices: int = 1) -> None:
        super().__init__(streamed=streamed, choices=choices)
        self._pieces: list[str] = []
        self._thoughts: list[str] = []
        self._plain = True  # nothing but reasoning and then text, so far
        self._finishes = 0
        self._identity: dict[str, Any] | None = None
        self._resumed = False  # the client has had frames of an earlier attempt
        self._last: dict[str, Any] = {}  # the fields of the last events, for `whole`
        self._choice: dict[str, Any] = {}

    def start(self, meter: Meter, extras: Extras, carried: Carried | None) -> None:
        super().start(meter, extras, carried)
        self._resumed = self._identity is not None

    @property
    def is_continuable(self) -> bool:
        return self._plain and not self._finishes

    def written(self) -> Partial:
        return Partial("".join(self._pieces), "".join(self._thoughts))

    def partial(self) -> Partial | None:
        return self.written() if self.is_continuable else None

    def heartbeat(self) -> bytes:
        return b": waiting\n\n"  # an empty delta would count as a first token

    def failure(self, error: dict[str, Any]) -> bytes:
        return sse.data_frame({"error": error})

    def closing(self) -> bytes:
        return sse.DONE

    @abstractmethod
    def _output(self, choice: dict[str, Any]) -> tuple[str, str, bool]:
        """A choice's text, its reasoning, and whether it carries any other output."""

    def _take(self, frame: bytes, event: dict[str, Any]) -> bytes:
        choices = event.get("choices")
        has_output = finishes = False
        for choice in choices if isinstance(choices, list) else ():
            if isinstance(choice, dict):
                has_output |= self._take_choice(choice)
                finishes |= bool(choice.get("finish_reason"))
        changed = self._resumed
        if TIMINGS in event and choices and not finishes:
            if has_output and PROGRESS not in event:  # or they may be the slot's previous request's
                self.meter.note_timings(event)
            if self.extras.live_timings:
                del event[TIMINGS]
                changed = True
        if PROGRESS in event:
            self.meter.progress(loose.mapping(event[PROGRESS]))
            if self.extras.progress or self.begun:
                if not has_output:
                    return b""
                del event[PROGRESS]
                changed = True
        has_totals = "usage" in event or TIMINGS in event or "metrics" in event
        if has_totals:
            self._take_totals(event)
            if self.extras.usage and "usage" in event:
                if not choices and TIMINGS not in event:
                    return b""
                del event["usage"]
                changed = True
        if self._identity is None:
            self._identity = {key: event[key] for key in _IDENTITY if key in event}
            self.id = event.get("id")
        elif self._resumed:
            if not has_output and not has_totals:
                return b""  # a second announcement of the role
            event.update(self._identity)
        if not self.streamed and (self.complete or not self._last):
            self._last.update(event)
        return self._pass_on(frame, event, changed)

    def _pass_on(self, frame: bytes, event: dict[str, Any], changed: bool) -> bytes:
        """A subclass may hold the event back."""
        return self._frame_for_client(frame, event, changed)

    def _frame_for_client(self, frame: bytes, event: dict[str, Any], changed: bool) -> bytes:
        return sse.data_frame(event) if changed and self.streamed else frame

    def _take_choice(self, choice: dict[str, Any]) -> bool:
        """Returns whether it adds to the answer or ends it."""
        text, thought, other = self._output(choice)
        if text or thought or other:
            self.meter.token()
            self.begun = True
            self._plain &= not (other or (thought and self._pieces))
            if self._plain or not self.streamed:
                if thought:
                    self._thoughts.append(thought)
                if text:
                    self._pieces.append(text)
        if not choice.get("finish_reason"):
            return bool(text or thought or other)
        self.meter.last_token = self.meter.now
        self._finishes += 1
        self._choice = choice
        self.complete = self._finishes >= self.choices
        return True

    def _take_totals(self, event: dict[str, Any]) -> None:
        if not self.complete and event.get("choices"):
            return
        self.meter.totals(event)
        if self.carried and isinstance(event.get("usage"), dict):
            event["usage"] = _joined_usage(event["usage"], self.carried)
        if (carried := self.carried) and isinstance(event.get(TIMINGS), dict):
            before = carried.first, carried.tokens, carried.so_far
            event[TIMINGS] = joined_timings(event[TIMINGS], *before)

    def _reply(self, kind: str, choice: dict[str, Any]) -> dict[str, Any]:
        self._last.pop(PROGRESS, None)
        return {**self._last, "choices": [choice], "object": kind}


def _joined_usage(usage: dict[str, Any], carried: Carried) -> dict[str, Any]:
    first = carried.first
    prompt = first.prompt_tokens + first.cached_tokens
    prompt = prompt or max(0, loose.count(usage.get("prompt_tokens")) - carried.tokens)
    completion = loose.count(usage.get("completion_tokens")) + carried.tokens
    joined = {
        **usage,
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if isinstance(details := usage.get("prompt_tokens_details"), dict):
        joined["prompt_tokens_details"] = {**details, "cached_tokens": first.cached_tokens}
    return joined
