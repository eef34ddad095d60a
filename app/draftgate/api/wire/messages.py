"""/v1/messages, Anthropic's format."""

from typing import Any

import orjson

from draftgate import loose
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Answer
from draftgate.api.wire.codec import Codec, assemble, read_message, required_list, text_of
from draftgate.policy.prompts.prompt import Prompt

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(status: int, message: str) -> dict[str, Any]:
    usual = "invalid_request_error" if 400 <= status < 500 else "api_error"
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, usual), "message": message}}


class MessageAnswer(Answer):
    relays_comments = False

    def __init__(self, *, streamed: bool, choices: int = 1) -> None:
        super().__init__(streamed=streamed)
        self._message: dict[str, Any] | None = None
        self._blocks: dict[int, dict[str, Any]] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def take(self, frame: bytes) -> bytes:
        if not frame.startswith(b"event: error"):
            return super().take(frame)
        # llama-server sends the error itself as the data, with no `error` key around it.
        event = sse.parse(sse.data_of(frame) or b"{}")
        return self._fail(frame, loose.mapping(event.get("error")) or event)

    def _take(self, frame: bytes, event: dict[str, Any]) -> bytes:
        kind, index = event.get("type"), loose.count(event.get("index"))
        if kind == "content_block_delta":
            self.meter.token()
            self.begun = True
            for field, piece in () if self.streamed else loose.mapping(event.get("delta")).items():
                if field != "type":
                    self._pieces.setdefault((index, field), []).append(loose.text(piece))
        elif kind == "message_start":
            message = loose.mapping(event.get("message"))
            self.meter.usage(loose.mapping(message.get("usage")))
            self.meter.generated = 0
            if self._message is not None and self.streamed:
                return b""
            self._message = message
        elif kind == "content_block_start":
            self.begun = True
            self._blocks[index] = loose.mapping(event.get("content_block"))
        elif kind == "message_delta":
            self._finish(event)
        elif kind == "message_stop":
            self.complete = self.ended = True
        return frame

    def _finish(self, event: dict[str, Any]) -> None:
        self.meter.totals(event)
        self.meter.last_token = self.meter.now
        message = {**(self._message or {}), **loose.mapping(event.get("delta"))}
        message["usage"] = loose.mapping(message.get("usage")) | loose.mapping(event.get("usage"))
        self._message, self.begun, self.complete = message, True, True

    def whole(self) -> dict[str, Any]:
        for (index, field), pieces in self._pieces.items():
            block = self._blocks.setdefault(index, {})
            if field == "partial_json":
                block["input"] = _arguments("".join(pieces))
            else:
                block[field] = loose.text(block.get(field)) + "".join(pieces)
        blocks = [self._blocks[index] for index in sorted(self._blocks)]
        for block in blocks:
            if block.get("type") == "tool_use":
                block.setdefault("input", {})
        return {**(self._message or {}), "content": blocks}

    def closing(self) -> bytes:
        return sse.named_frame({"type": "message_stop"})

    def heartbeat(self) -> bytes:
        return sse.named_frame({"type": "ping"})

    def failure(self, error: dict[str, Any]) -> bytes:
        status = loose.count(error.get("code")) or 500
        return sse.named_frame(anthropic_error(status, loose.text(error.get("message"))))


def _arguments(text: str) -> object:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return {}  # as llama-server gives for a call that was cut short


class Messages(Codec):
    name = "messages"
    path = "/v1/messages"
    limits = ("max_tokens",)
    answer = MessageAnswer
    system_field = "system"

    def read_prompt(self, body: dict[str, Any]) -> Prompt:
        prompt = Prompt()
        messages = [read_message(message, prompt) for message in required_list(body, "messages")]
        return assemble(prompt, body.get("tools"), text_of(body.get("system"), prompt), messages)
