"""The wire formats with named events: /v1/messages and /v1/responses. Neither has timings."""

import json
from contextlib import suppress

from .formats import Format, data, new_id

_STOP_REASONS = {"length": "max_tokens", "stop": "end_turn", "tool_calls": "tool_use"}


def event(name, **fields):
    return f"event: {name}\n" + data({"type": name, **fields})


class Messages(Format):
    def _kinds(self):
        return [kind for kind, pieces in self.generation.parts.items() if pieces]

    def _message(self, content, stop_reason, output_tokens):
        run = self.generation
        usage = {"cache_read_input_tokens": run.cached, "input_tokens": run.read}
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self.model,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": usage | {"output_tokens": output_tokens},
        }

    def _block(self, kind, text):
        if kind == "text":
            return {"type": "text", "text": text}
        if kind == "reasoning":
            return {"type": "thinking", "thinking": text}
        return {"type": "tool_use", "id": self.call_id, "name": self.tool_name}

    def _start(self):
        return [event("message_start", message=self._message([], None, 0))]

    def token(self, kind, piece):
        run = self.generation
        frames = self._start() if run.generated == 1 else []
        index = self._kinds().index(kind)
        if len(run.parts[kind]) == 1:
            block = self._block(kind, "")
            frames.append(event("content_block_start", index=index, content_block=block))
            piece = self.echo_in_stream + piece if kind == "text" else piece
        delta = {
            "text": {"type": "text_delta", "text": piece},
            "reasoning": {"type": "thinking_delta", "thinking": piece},
            "tool": {"type": "input_json_delta", "partial_json": piece},
        }[kind]
        return [*frames, event("content_block_delta", index=index, delta=delta)]

    def last(self):
        run = self.generation
        frames = [] if self._kinds() else self._start()
        for index, kind in enumerate(self._kinds()):
            if kind == "reasoning":
                delta = {"type": "signature_delta", "signature": ""}
                frames.append(event("content_block_delta", index=index, delta=delta))
            frames.append(event("content_block_stop", index=index))
        delta = {"stop_reason": _STOP_REASONS[run.finish], "stop_sequence": None}
        frames.append(event("message_delta", delta=delta, usage={"output_tokens": run.generated}))
        return [*frames, event("message_stop")]

    def whole(self):
        run = self.generation
        blocks = []
        for kind in self._kinds():
            echo = self.echo_in_whole if kind == "text" else ""
            block = self._block(kind, echo + run.text(kind))
            if kind == "reasoning":
                block["signature"] = ""
            elif kind == "tool":
                block["input"] = {}
                with suppress(ValueError):  # cut short by the token limit
                    block["input"] = json.loads(run.text(kind))
            blocks.append(block)
        return self._message(blocks, _STOP_REASONS[run.finish], run.generated)

    def error(self, error):
        return "event: error\n" + data(error)


class Responses(Format):
    def __init__(self, generation):
        super().__init__(generation)
        self.id = new_id("resp_")
        self._ids = {"text": new_id("msg_"), "reasoning": new_id("rs_"), "tool": new_id("fc_")}

    def _part(self):
        text = self.generation.text()
        return {"type": "output_text", "annotations": [], "logprobs": [], "text": text}

    def _item(self, kind, done=True):
        status = "completed" if done else "in_progress"
        text = self.generation.text(kind) if done else ""
        if kind == "text":
            item = {"type": "message", "status": status, "id": self._ids[kind]}
            return item | {"content": [self._part()] if done else [], "role": "assistant"}
        if kind == "reasoning":
            item = {"id": self._ids[kind], "summary": [], "type": "reasoning"}
            content = [{"text": text, "type": "reasoning_text"}] if done else []
            return item | {"content": content, "encrypted_content": "", "status": status}
        item = {"type": "function_call", "status": status, "arguments": text}
        return item | {"call_id": self._ids[kind], "name": self.tool_name}

    def _start(self):
        response = {"id": self.id, "object": "response", "status": "in_progress"}
        return [event(f"response.{name}", response=response) for name in ("created", "in_progress")]

    def token(self, kind, piece):
        run, item_id = self.generation, self._ids[kind]
        frames = self._start() if run.generated == 1 else []
        if len(run.parts[kind]) == 1:
            frames.append(event("response.output_item.added", item=self._item(kind, done=False)))
            if kind == "text":
                part = {"type": "output_text", "text": ""}
                frames.append(event("response.content_part.added", item_id=item_id, part=part))
        name = {"text": "output_text", "reasoning": "reasoning_text"}.get(
            kind, "function_call_arguments"
        )
        return [*frames, event(f"response.{name}.delta", item_id=item_id, delta=piece)]

    def last(self):
        run, item_id = self.generation, self._ids["text"]
        kinds = [kind for kind, pieces in run.parts.items() if pieces]
        frames = [] if kinds else self._start()
        items = {kind: self._item(kind) for kind in kinds}
        items.get("reasoning", {}).pop("status", None)
        for kind in kinds:
            if kind == "text":
                frames += [
                    event("response.output_text.done", item_id=item_id, text=run.text()),
                    event("response.content_part.done", item_id=item_id, part=self._part()),
                ]
            frames.append(event("response.output_item.done", item=items[kind]))
        response = self.whole() | {"output": list(items.values())}
        del response["completed_at"]
        return [*frames, event("response.completed", response=response)]

    def whole(self):
        run = self.generation
        return {
            "completed_at": self.created,
            "created_at": self.created,
            "id": self.id,
            "model": self.model,
            "object": "response",
            "output": [self._item(kind) for kind, pieces in run.parts.items() if pieces],
            "status": "completed",
            "usage": {
                "input_tokens": run.prompt_tokens,
                "output_tokens": run.generated,
                "total_tokens": run.prompt_tokens + run.generated,
                "input_tokens_details": {"cached_tokens": run.cached},
            },
        }
