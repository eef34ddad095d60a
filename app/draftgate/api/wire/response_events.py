"""A chat answer in the events of llama-server's /v1/responses, and those that it lacks."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from draftgate.api.wire.responses import CUT_SHORT
from draftgate.api.wire.translation import Event, EventWriter, Usage
from draftgate.engine.client.conversion import Conversion
from draftgate.engine.client.timings import TIMINGS


@dataclass(slots=True)
class _Item:
    id: str
    fields: Event  # those that never change
    pieces: list[str] = field(default_factory=list)


class ResponseEvents(EventWriter):
    def __init__(self, conversion: Conversion) -> None:
        super().__init__(conversion)
        self._response: Event = {"id": _new_id("resp"), "object": "response"}
        self._items: dict[str | int, _Item] = {}  # the reasoning, the message and each call

    def start(self, chunk: Event, usage: Usage) -> Iterator[Event]:
        self._response["model"] = chunk.get("model")
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": {**self._response, "status": "in_progress"}}

    def thought(self, piece: str) -> Iterator[Event]:
        if "reasoning" not in self._items:
            id_ = _new_id("rs")
            fields = {"id": id_, "summary": [], "type": "reasoning", "encrypted_content": ""}
            yield self._open("reasoning", _Item(id_, fields), content=[])
            part = {"type": "reasoning_text", "text": ""}
            yield {"type": "response.content_part.added", "item_id": id_, "part": part}
        yield self._delta("reasoning", "reasoning_text", piece)

    def text(self, piece: str) -> Iterator[Event]:
        if "message" not in self._items:
            id_ = _new_id("msg")
            fields = {"id": id_, "role": "assistant", "type": "message"}
            yield self._open("message", _Item(id_, fields), content=[])
            part = {"type": "output_text", "text": ""}
            yield {"type": "response.content_part.added", "item_id": id_, "part": part}
        yield self._delta("message", "output_text", piece)

    def call(self, number: int, call_id: str, name: str, piece: str) -> Iterator[Event]:
        if number not in self._items:
            id_ = f"fc_{call_id}"
            fields = {"type": "function_call", "call_id": id_, "name": name}
            if self.conversion.gives_calls_an_item_id:
                fields |= {"id": id_, "call_id": f"call_{call_id}"}
            yield self._open(number, _Item(id_, fields), arguments="")
        if piece:
            yield self._delta(number, "function_call_arguments", piece)

    def end(self, finish: str, usage: Usage, timings: Event | None) -> Iterator[Event]:
        ending: Event = CUT_SHORT if finish == "length" else {"status": "completed"}
        output: list[Event] = []
        for key, item in self._items.items():
            text, named = "".join(item.pieces), {"item_id": item.id}
            is_last = len(output) + 1 == len(self._items)
            done: Event = {"status": ending["status"] if is_last else "completed"}
            if isinstance(key, int):
                done["arguments"] = text
                yield {"type": "response.function_call_arguments.done", **named, "arguments": text}
            else:
                part = {"type": "output_text", "annotations": [], "logprobs": [], "text": text}
                if key == "reasoning":
                    done, part = {}, {"type": "reasoning_text", "text": text}
                done["content"] = [part]
                yield {"type": f"response.{part['type']}.done", **named, "text": text}
                yield {"type": "response.content_part.done", **named, "part": part}
            output.append(item.fields | done)
            yield {"type": "response.output_item.done", "item": output[-1]}
        response = {
            **self._response,
            **ending,
            "output": output,
            "usage": {
                "input_tokens": usage.prompt,
                "output_tokens": usage.generated,
                "total_tokens": usage.prompt + usage.generated,
                "input_tokens_details": {"cached_tokens": usage.cached},
            },
        }
        timed = {TIMINGS: timings} if timings and self.conversion.times_streams else {}
        yield {"type": f"response.{ending['status']}", "response": response, **timed}

    def _open(self, key: str | int, item: _Item, **empty: object) -> Event:
        self._items[key] = item
        added = {**item.fields, **empty, "status": "in_progress"}
        return {"type": "response.output_item.added", "item": added}

    def _delta(self, key: str | int, kind: str, piece: str) -> Event:
        item = self._items[key]
        item.pieces.append(piece)
        return {"type": f"response.{kind}.delta", "item_id": item.id, "delta": piece}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"
