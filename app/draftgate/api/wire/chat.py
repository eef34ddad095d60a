"""/v1/chat/completions."""

from dataclasses import dataclass, field
from typing import Any

from draftgate import loose
from draftgate.api.wire.answer import Partial
from draftgate.api.wire.choices import ChoicesAnswer
from draftgate.api.wire.codec import (
    Codec,
    assemble,
    canonical_json,
    invalid,
    read_message,
    required_list,
)
from draftgate.engine.client.conversion import REASONING
from draftgate.policy.prompts.prompt import Message, Prompt

_TEXT_FIELDS = ("role", "content", REASONING)


@dataclass(slots=True)
class _Held:
    """The frames from the first tool call on, and how the answer stood before them."""

    until: float
    begun: bool
    identity: dict[str, Any] | None
    frames: list[tuple[bytes, dict[str, Any], bool]] = field(default_factory=list)


class ChatAnswer(ChoicesAnswer):
    """Holds tool calls until the answer is whole, as no backend would go on from half of one."""

    def __init__(self, *, streamed: bool, choices: int = 1) -> None:
        super().__init__(streamed=streamed, choices=choices)
        self._other_deltas: list[dict[str, Any]] = []
        self._held: _Held | None = None

    def drop_held_calls(self) -> None:
        if held := self._held:
            self.begun, self._identity = held.begun, held.identity
            self._held, self._plain = None, True

    def _pass_on(self, frame: bytes, event: dict[str, Any], changed: bool) -> bytes:
        if self._held is None:
            return self._frame_for_client(frame, event, changed)
        self._held.frames.append((frame, event, changed))
        # Some clients give up on a stream that has long brought only heartbeats.
        return self._release() if self.complete or self.meter.now > self._held.until else b""

    def _release(self) -> bytes:
        held, self._held = self._held.frames if self._held else [], None
        return b"".join(self._frame_for_client(*each) for each in held)

    def _done(self, frame: bytes) -> bytes:
        return self._release() + frame

    def _output(self, choice: dict[str, Any]) -> tuple[str, str, bool]:
        delta = choice.get("delta")
        if not isinstance(delta, dict):
            return "", "", False
        text = delta.get("content")
        if len(delta) == 1 and isinstance(text, str):
            return text, "", False
        others = {key: v for key, v in delta.items() if v and key not in _TEXT_FIELDS}
        if others and not self.streamed:
            self._other_deltas.append(others)
        elif "tool_calls" in others and self._plain and self.hold_seconds and self.choices == 1:
            self._held = _Held(self.meter.now + self.hold_seconds, self.begun, self._identity)
        return loose.text(text), loose.text(delta.get(REASONING)), bool(others)

    def whole(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": "".join(self._pieces)}
        if self._thoughts:
            message[REASONING] = "".join(self._thoughts)
        choice = {key: value for key, value in self._choice.items() if key != "delta"}
        choice["message"] = message | _joined(self._other_deltas)
        return self._reply("chat.completion", choice)


def _joined(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    """Text adds up, tool calls add up by their index, and of anything else the last stands."""
    values: dict[str, list[Any]] = {}
    for delta in deltas:
        for key, value in delta.items():
            values.setdefault(key, []).append(value)
    joined: dict[str, Any] = {}
    for key, parts in values.items():
        if key == "tool_calls":
            calls: dict[int, list[dict[str, Any]]] = {}
            for call in (call for part in parts for call in loose.mappings(part)):
                calls.setdefault(loose.count(call.pop("index", 0)), []).append(call)
            joined[key] = [_joined(calls[index]) for index in sorted(calls)]
        elif key == "function":
            joined[key] = _joined(loose.mappings(parts))
        elif key not in ("id", "type") and all(isinstance(part, str) for part in parts):
            joined[key] = "".join(parts)
        else:
            joined[key] = parts[-1]
    return joined


class Chat(Codec):
    name = "chat"
    path = "/v1/chat/completions"
    limits = ("n_predict", "max_completion_tokens", "max_tokens")
    answer = ChatAnswer
    has_timings = True

    def read_prompt(self, body: dict[str, Any]) -> Prompt:
        if body.get("tools") not in (None, []):
            _functions(body, "tools")
        prompt = Prompt()
        messages = [_read(message, prompt) for message in required_list(body, "messages")]
        return assemble(prompt, body.get("tools"), "", messages)

    def continued(self, body: dict[str, Any], partial: Partial) -> dict[str, Any] | None:
        message = {"role": "assistant", "content": partial.text}
        if partial.reasoning:
            # The template writes the line breaks around it again.
            trim = str.strip if partial.text else str.lstrip
            message[REASONING] = trim(partial.reasoning, "\n")
        return {**body, "messages": [*body["messages"], message]}


def _read(message: dict[str, Any], prompt: Prompt) -> Message:
    read = read_message(message, prompt)
    if not message.get("tool_calls"):
        return read
    return Message(read.role, read.text + canonical_json(_functions(message, "tool_calls")))


def _functions(holder: dict[str, Any], field: str) -> list[object]:
    """Other kinds than functions are the backend's to judge."""
    entries = required_list(holder, field)
    for entry in entries:
        named = isinstance(loose.mapping(entry.get("function")).get("name"), str)
        if not named and entry.get("type", "function") == "function":
            raise invalid(f"Every function in `{field}` needs `function.name`, as a string.")
    return [entry.get("function") for entry in entries]
