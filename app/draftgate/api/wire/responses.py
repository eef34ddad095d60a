"""/v1/responses."""

import secrets
import time
from typing import Any

from draftgate import loose
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Answer
from draftgate.api.wire.codec import Codec, assemble, listed, text_of
from draftgate.policy.prompts.prompt import Message, Prompt

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ResponseAnswer(Answer):
    relays_comments = False

    def __init__(self, *, streamed: bool, choices: int = 1) -> None:
        super().__init__(streamed=streamed)
        self._created = False  # the client has had `response.created`
        self._response: dict[str, Any] = {}

    def _take(self, frame: bytes, event: dict[str, Any]) -> bytes:
        kind = loose.text(event.get("type"))
        response = event.get("response")
        if kind == "error":
            return self._fail(frame, event)
        if not isinstance(response, dict):
            self.begun = True
            if kind.endswith(".delta"):
                self.meter.token()
            return frame
        if kind == "response.created":
            if self._created:
                return b""
            self._created, self.id = True, response.get("id")
        elif kind in _ENDINGS:
            self.meter.totals({**response, **event, "usage": response.get("usage")})
            self.meter.last_token = self.meter.now
            self._response, self.complete, self.ended = response, True, True
            if kind == "response.failed":
                self.error = loose.mapping(response.get("error")) or {"message": "It failed."}
        if not self.streamed or not self._created or response.get("id") == self.id:
            return frame
        response["id"] = self.id
        return sse.named_frame(event) if kind.isprintable() and kind else frame

    def whole(self) -> dict[str, Any]:
        for item in loose.mappings(self._response.get("output")):
            item.setdefault("status", "completed")
        return {"completed_at": self._response.get("created_at"), **self._response}

    def heartbeat(self) -> bytes:
        """Codex's idle timer ignores comments, and SDKs want `response.created` first."""
        return self._announce() or self._event("response.in_progress", "in_progress")

    def failure(self, error: dict[str, Any]) -> bytes:
        overflow = error.get("type") == "exceed_context_size_error"
        code = "context_length_exceeded" if overflow else "server_error"
        details = {"code": code, "message": loose.text(error.get("message"))}
        return self._announce() + self._event("response.failed", "failed", error=details)

    def _backend_error(self, frame: bytes, error: dict[str, Any]) -> bytes:
        return self.failure(error)  # Codex ignores llama-server's bare error event

    def _announce(self) -> bytes:
        if self._created:
            return b""
        self._created, self.id = True, f"resp_{secrets.token_hex(16)}"
        return self._event("response.created", "in_progress")

    def _event(self, kind: str, status: str, **fields: object) -> bytes:
        response = {"id": self.id, "object": "response", "created_at": int(time.time())}
        response |= {"status": status, "output": [], **fields}
        return sse.named_frame({"type": kind, "response": response})


class Responses(Codec):
    name = "responses"
    path = "/v1/responses"
    limits = ("max_output_tokens",)
    answer = ResponseAnswer
    history_field = "input"
    system_field = "instructions"
    text_part = "input_text"

    def read_prompt(self, body: dict[str, Any]) -> Prompt:
        prompt = Prompt()
        if isinstance(body.get("input"), str):
            messages = [Message("user", body["input"])]
        else:
            items = (item for item in listed(body, "input") if item.get("type") != "reasoning")
            messages = [_read(item, prompt) for item in items]
        return assemble(prompt, body.get("tools"), loose.text(body.get("instructions")), messages)


def _read(item: dict[str, Any], prompt: Prompt) -> Message:
    kind = loose.text(item.get("type"))
    if kind.endswith("_output"):
        return Message("tool", text_of(item.get("output"), prompt))
    if kind.endswith("_call"):
        arguments = loose.text(item.get("arguments") or item.get("input"))
        return Message("assistant", loose.text(item.get("name")) + arguments)
    return Message(loose.text(item.get("role")), text_of(item.get("content"), prompt))
