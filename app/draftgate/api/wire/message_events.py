"""A chat answer in the events of llama-server's /v1/messages."""

from collections.abc import Iterator

from draftgate.api.wire.translation import Event, EventWriter, Usage
from draftgate.engine.client.conversion import Conversion

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class MessageEvents(EventWriter):
    def __init__(self, conversion: Conversion) -> None:
        super().__init__(conversion)
        self._indices: dict[str | int, int] = {}  # of the thinking, the text and each call

    def start(self, chunk: Event, usage: Usage) -> Iterator[Event]:
        message: Event = {
            "id": chunk.get("id"),
            "type": "message",
            "role": "assistant",
            "content": [],
            "model": chunk.get("model"),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "cache_read_input_tokens": usage.cached,
                "input_tokens": usage.prompt - usage.cached,
                "output_tokens": 0,
            },
        }
        yield {"type": "message_start", "message": message}

    def thought(self, piece: str) -> Iterator[Event]:
        yield from self._open("thinking", {"type": "thinking", "thinking": ""})
        yield self._delta("thinking", type="thinking_delta", thinking=piece)

    def text(self, piece: str) -> Iterator[Event]:
        yield from self._open("text", {"type": "text", "text": ""})
        yield self._delta("text", type="text_delta", text=piece)

    def call(self, number: int, call_id: str, name: str, piece: str) -> Iterator[Event]:
        yield from self._open(number, {"type": "tool_use", "id": call_id, "name": name})
        if piece:
            yield self._delta(number, type="input_json_delta", partial_json=piece)

    def end(self, finish: str, usage: Usage, timings: Event | None) -> Iterator[Event]:
        for block, index in self._indices.items():
            if block == "thinking":
                yield self._delta(block, type="signature_delta", signature="")
            yield {"type": "content_block_stop", "index": index}
        delta = {"stop_reason": _STOP_REASONS.get(finish, "end_turn"), "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": usage.generated}}
        yield {"type": "message_stop"}

    def _open(self, block: str | int, empty: Event) -> Iterator[Event]:
        if block not in self._indices:
            index = self._indices[block] = len(self._indices)
            yield {"type": "content_block_start", "index": index, "content_block": empty}

    def _delta(self, block: str | int, **delta: str) -> Event:
        return {"type": "content_block_delta", "index": self._indices[block], "delta": delta}
