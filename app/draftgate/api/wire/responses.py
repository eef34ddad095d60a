"""/v1/responses."""

import secrets
import time
from itertools import count
from typing import Any

from draftgate import loose
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Answer
from draftgate.api.wire.codec import Codec, assemble, required_list, text_of
from draftgate.policy.prompts.prompt import Message, Prompt

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_OF_A_PART = ("response.content_part.", "response.output_text.", "response.reasoning_text.")
CUT_SHORT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}


class ResponseAnswer(Answer):
    """Adds the fields that OpenAI's clients need and llama-server leaves out."""

    relays_comments = False

    def __init__(self, *, streamed: bool, choices: int = 1) -> None:
        super().__init__(streamed=streamed)
        self._created = False  # the client has had `response.created`
        self._created_at = int(time.time())
        self._response: dict[str, Any] = {}
        self._sequence = count()
        self._indices: dict[str, int] = {}  # of the output items, by id
        self._reasoning_tokens = 0

    def take_event(self, event: dict[str, Any]) -> bytes:
        return self._take(b"", event)

    def _take(self, frame: bytes, event: dict[str, Any]) -> bytes:
        kind = loose.text(event.get("type"))
        response = event.get("response")
        if kind == "error":
            return self._fail(frame, event)
        if not isinstance(response, dict):
            self._take_output(kind, event)
        elif kind == "response.created" and self._created:
            return b""
        else:
            self._take_response(kind, event, response)
        return self._frame(event) if self.streamed and kind and kind.isprintable() else frame

    def _take_output(self, kind: str, event: dict[str, Any]) -> None:
        self.begun = True
        if kind.endswith(".delta"):
            self.meter.token()
            self._reasoning_tokens += kind == "response.reasoning_text.delta"
        item = loose.mapping(event.get("item"))
        if id_ := loose.text(event.get("item_id") or item.get("id") or item.get("call_id")):
            event.setdefault("output_index", self._indices.setdefault(id_, len(self._indices)))
        if kind.startswith(_OF_A_PART):
            event.setdefault("content_index", 0)
        if kind.startswith("response.output_text."):
            event.setdefault("logprobs", [])
        elif (part := loose.mapping(event.get("part"))).get("type") == "output_text":
            part.setdefault("annotations", [])

    def _take_response(self, kind: str, event: dict[str, Any], response: dict[str, Any]) -> None:
        if kind == "response.created":
            self._created, self.id = True, response.get("id")
        elif self._created:
            response["id"] = self.id
        event["response"] = response = self._filled(response)
        if kind in _ENDINGS:
            self.meter.totals({**response, **event, "usage": response.get("usage")})
            self.meter.last_token = self.meter.now
            self._response, self.complete, self.ended = response, True, True
            if kind == "response.failed":
                self.error = loose.mapping(response.get("error")) or {"message": "It failed."}
            elif response.get("status") == "incomplete":
                event["type"] = "response.incomplete"

    def _filled(self, response: dict[str, Any]) -> dict[str, Any]:
        if usage := loose.mapping(response.get("usage")):
            read = loose.mapping(usage.get("input_tokens_details"))
            usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0, **read}
            usage.setdefault("output_tokens_details", {"reasoning_tokens": self._reasoning_tokens})
            # llama-server's own route calls every answer completed.
            if self.limit and loose.count(usage.get("output_tokens")) >= self.limit:
                response |= CUT_SHORT if response.get("status") == "completed" else {}
        return {"created_at": self._created_at, "output": [], **self.echoed, **response}

    def rewritten(self, body: bytes, reply: dict[str, Any]) -> bytes:
        return sse.dump(self._filled(reply))

    def whole(self) -> dict[str, Any]:
        for item in loose.mappings(self._response.get("output")):
            item.setdefault("status", "completed")
        return {"completed_at": int(time.time()), **self._response}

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
        response = {"id": self.id, "object": "response", "status": status, **fields}
        return self._frame({"type": kind, "response": self._filled(response)})

    def _frame(self, event: dict[str, Any]) -> bytes:
        event["sequence_number"] = next(self._sequence)
        return sse.named_frame(event)


class Responses(Codec):
    name = "responses"
    path = "/v1/responses"
    limits = ("max_output_tokens",)
    answer = ResponseAnswer
    history_field = "input"
    system_field = "instructions"
    text_part = "input_text"

    def echoed(self, body: dict[str, Any]) -> dict[str, Any]:
        usual = {"model": "", "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return usual | {name: body[name] for name in usual if body.get(name) is not None}

    def read_prompt(self, body: dict[str, Any]) -> Prompt:
        prompt = Prompt()
        if isinstance(body.get("input"), str):
            messages = [Message("user", body["input"])]
        else:
            items = required_list(body, "input")
            messages = [_read(item, prompt) for item in items if item.get("type") != "reasoning"]
        return assemble(prompt, body.get("tools"), loose.text(body.get("instructions")), messages)


def _read(item: dict[str, Any], prompt: Prompt) -> Message:
    kind = loose.text(item.get("type"))
    if kind.endswith("_output"):
        return Message("tool", text_of(item.get("output"), prompt))
    if kind.endswith("_call"):
        arguments = loose.text(item.get("arguments") or item.get("input"))
        return Message("assistant", loose.text(item.get("name")) + arguments)
    return Message(loose.text(item.get("role")), text_of(item.get("content"), prompt))
