"""The wire formats of chat, /v1/completions and /completion, down to the order of keys.

A format turns a generation into `whole()`, or into frames: `progress()`, `token()`, `last()`.
"""

import math
import os
import time

from .prompts import token_id
from .web import to_json

BUILD = "b1-fake"


def new_id(prefix):
    return prefix + os.urandom(16).hex()


def data(payload):
    return f"data: {to_json(payload)}\n\n"


class Format:
    def __init__(self, generation):
        self.generation, self.body = generation, generation.body
        self.settings = generation.settings
        self.model = generation.server.name
        self.id, self.created = new_id("chatcmpl-"), int(time.time())
        self.call_id = new_id("")
        partial = generation.partial or ""
        era = "vllm" if self.settings.vllm else self.settings.era
        repeats = era == "current" and not self.body.get("continue_final_message")
        self.echo_in_whole = partial if era in ("new", "current") else ""
        self.echo_in_stream = partial if repeats else ""

    @property
    def tool_name(self):
        tool = (self.body.get("tools") or [{}])[0]
        first = tool.get("function", tool).get("name", "get_weather")
        return self.settings.call.partition(":")[0] or first

    def progress(self):
        return []

    def error(self, error):
        return data({"error": error})

    def timings(self):
        return {} if self.settings.vllm else {"timings": self.generation.timings()}

    def live_timings(self):
        return self.timings() if self.body.get("timings_per_token") else {}

    def progress_fields(self):
        """Progress chunks carry what the slot's previous request left in `timings`."""
        run = self.generation
        fields = self.live_timings()
        if fields:
            stale = {"predicted_ms": run.server.last_timings.get("predicted_ms", 0.0)}
            fields["timings"] |= stale if run.read else run.server.last_timings
        return fields | {
            "prompt_progress": {
                "total": run.prompt_tokens,
                "cache": run.cached,
                "processed": run.cached + run.read,
                "time_ms": int(run.prompt_ms),
            }
        }

    def usage(self):
        run = self.generation
        usage = {
            "completion_tokens": run.generated,
            "prompt_tokens": run.prompt_tokens,
            "total_tokens": run.generated + run.prompt_tokens,
        }
        details = None if self.settings.vllm else {"cached_tokens": run.cached}
        return {"usage": usage | {"prompt_tokens_details": details}}

    def logprobs(self, pieces, first=0):
        """A drafter zeroes all but the first. The real b8646 leaves some of those out, too."""
        entries = []
        for index, piece in enumerate(pieces, first):
            entry = {"id": token_id(piece), "token": piece, "bytes": list(piece.encode())}
            entry["logprob"] = 0.0 if index and self.generation.draft_length else -0.25
            entries.append(entry | {"top_logprobs": [entry]})
        return {"content": entries}

    @property
    def wants_usage(self):
        return (self.body.get("stream_options") or {}).get("include_usage")


class Chat(Format):
    _held = ""

    def _chunk(self, choices, **extra):
        head = {"choices": choices, "created": self.created, "id": self.id, "model": self.model}
        return data(head | {"system_fingerprint": BUILD, "object": "chat.completion.chunk"} | extra)

    def _delta(self, delta, finish=None, logprobs=None, **extra):
        choice = {"finish_reason": finish, "index": 0, "delta": delta}
        return self._chunk([choice | {"logprobs": logprobs} if logprobs else choice], **extra)

    def _role(self, **extra):
        content = "" if self.settings.vllm else None
        return self._delta({"role": "assistant", "content": content}, **extra)

    def progress(self):
        return [self._role(**self.progress_fields())]

    def token(self, kind, piece):
        run = self.generation
        frames = [self._role()] if run.generated == 1 else []
        logprobs = self.body.get("logprobs") and self.logprobs([piece], run.generated - 1)
        if kind == "tool":
            call = {"index": 0, "function": {"arguments": piece}}
            if len(run.parts["tool"]) == 1:
                function = {"name": self.tool_name, "arguments": piece}
                call = {"index": 0, "id": self.call_id, "type": "function", "function": function}
            delta = {"tool_calls": [call]}
        elif kind == "reasoning":
            delta = {"reasoning_content": piece}
        elif self.settings.vllm and run.draft_length and run.generated % 3 != 1:
            self._held += piece  # vLLM sends a step's accepted tokens as one chunk
            return frames
        else:
            delta = {"content": self.echo_in_stream + self._held + piece}
            self.echo_in_stream = self._held = ""
        return [*frames, self._delta(delta, None, logprobs, **self.live_timings())]

    def last(self):
        finish, delta = self.generation.finish, {"content": self._held} if self._held else {}
        if self.wants_usage:
            frames = [self._delta(delta, finish), self._chunk([], **self.usage(), **self.timings())]
        else:
            frames = [self._delta(delta, finish, **self.timings())]
        return [*frames, "data: [DONE]\n\n"]

    def whole(self):
        run = self.generation
        message = {"role": "assistant", "content": self.echo_in_whole + run.text()}
        if run.parts["reasoning"]:
            message["reasoning_content"] = run.text("reasoning")
        if run.parts["tool"]:
            function = {"name": self.tool_name, "arguments": run.text("tool")}
            message["tool_calls"] = [{"type": "function", "function": function, "id": self.call_id}]
        choice = {"finish_reason": run.finish, "index": 0, "message": message}
        if self.body.get("logprobs"):
            choice["logprobs"] = self.logprobs(run.parts["text"])
        return {
            "choices": [choice | {"index": index} for index in range(self.body.get("n") or 1)],
            "created": self.created,
            "model": self.model,
            "system_fingerprint": BUILD,
            "object": "chat.completion",
            **self.usage(),
            "id": self.id,
            **self.timings(),
        }


class Completions(Format):
    def _reply(self, pieces, finish=None, usage=None, first=0, **extra):
        logprobs = self.logprobs(pieces, first) if pieces and self.body.get("logprobs") else None
        choice = {"text": "".join(pieces), "index": 0, "logprobs": logprobs}
        return {
            "choices": [choice | {"finish_reason": finish}],
            "created": self.created,
            "model": self.model,
            "system_fingerprint": BUILD,
            "object": "text_completion",
            **(usage or {}),
            "id": self.id,
            **extra,
        }

    def progress(self):
        return [data(self._reply([], **self.progress_fields()))]

    def token(self, kind, piece):
        first = self.generation.generated - 1
        return [data(self._reply([piece], first=first, **self.live_timings()))]

    def last(self):
        finish = self.generation.finish
        if not self.settings.vllm:
            frames = [self._reply([], finish, self.usage(), **self.timings())]
        else:
            frames = [self._reply([], finish)]
            if self.wants_usage:
                frames.append(self._reply([], usage=self.usage()) | {"choices": []})
        return [*map(data, frames), "data: [DONE]\n\n"]

    def whole(self):
        run = self.generation
        return self._reply(run.parts["text"], run.finish, self.usage(), **self.timings())


class Native(Format):
    def _partial(self, pieces, **extra):
        run = self.generation
        chunk = {"index": 0, "content": "".join(pieces), "tokens": list(map(token_id, pieces))}
        chunk |= {"stop": False, "id_slot": -1, "tokens_predicted": run.generated}
        return [data(chunk | {"tokens_evaluated": run.prompt_tokens} | extra)]

    def progress(self):
        return self._partial([], **self.progress_fields())

    def token(self, kind, piece):
        return self._partial([piece], **self.live_timings())

    def last(self):
        return [data(self.whole() | {"content": ""})]

    def _tokens_and_probabilities(self):
        """A word in capitals is nearly as likely as the word."""
        pieces, is_ik = self.generation.pieces, self.settings.era == "ik"
        best = -1.5 if self.generation.settings.word == "spoiled" else -0.7
        ranks = [{piece.upper(): best - 0.1, piece: best} for piece in pieces]
        if is_ik:
            ranks = [[{"tok_str": p, "prob": math.exp(n)} for p, n in r.items()] for r in ranks]
        else:
            ranks = [[{"id": token_id(p), "logprob": n} for p, n in r.items()] for r in ranks]
        places = [{"probs" if is_ik else "top_logprobs": each} for each in ranks]
        tokens = list(map(token_id, pieces)) if self.body.get("return_tokens") else []
        return ({} if is_ik else {"tokens": tokens}) | (
            {"completion_probabilities": places} if self.body.get("n_probs") else {}
        )

    def whole(self):
        run = self.generation
        return {
            "index": 0,
            "content": run.text(),
            **self._tokens_and_probabilities(),
            "id_slot": run.slot_id,
            "stop": True,
            "model": self.model,
            "tokens_predicted": run.generated,
            "tokens_evaluated": run.prompt_tokens,
            "generation_settings": {"temperature": self.body.get("temperature", 0.8)},
            "prompt": run.prompt,
            "has_new_line": False,
            "truncated": False,
            "stop_type": "limit" if run.finish == "length" else "eos",
            "stopping_word": "",
            "tokens_cached": run.prompt_tokens + run.generated - 1,
            **self.timings(),
        }
