"""A routed request: parsed once, and written out for each attempt."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from draftgate import loose
from draftgate.api.body import asks_for_logprobs, dump_body
from draftgate.api.wire.codec import Codec
from draftgate.engine.timings import ASK_PROGRESS
from draftgate.errors import RequestError
from draftgate.pool.caches import Recall
from draftgate.routing.prompt import Prompt

# The fields that differ between attempts. The rest of the body is written only once.
_SETTINGS = ("model", "stream", "stream_options", ASK_PROGRESS)
# With one of these, a stream does not hold all that the whole reply would.
_NOT_REBUILDABLE = ("echo", "verbose", "return_tokens", "best_of", "background")
_CONSTRAINTS = ("grammar", "json_schema", "grammar_triggers", "continue_final_message")
_SESSION_HEADERS = (
    *("x-claude-code-session-id", "x-claude-code-agent-id"),
    *("thread-id", "thread_id", "session-id", "session_id", "x-session-id", "x-session-affinity"),
    *("x-openwebui-chat-id", "x-conversation-id"),
)


@dataclass(slots=True)
class Call:
    codec: Codec
    encoded: bytes  # the body without its settings
    settings: dict[str, Any]
    stream: bool
    max_tokens: int | None
    choices: int
    temperature: float | None
    logprobs: bool
    prefilled: bool  # its last message is the start of the answer
    rebuildable: bool  # may be streamed upstream although the client wants it whole
    continuable: bool  # may go on from a partial answer on another backend
    teaches: bool
    uses_cache: bool
    session: str | None

    @property
    def model(self) -> str | None:
        return loose.text(self.settings.get("model")) or None

    @property
    def wants_usage(self) -> bool:
        return loose.mapping(self.settings.get("stream_options")).get("include_usage") is True

    def encode(self, changes: Mapping[str, Any], body: bytes | None = None) -> bytes:
        return _spliced(body or self.encoded, {**self.settings, **changes})

    def limited_to(self, tokens: int) -> dict[str, int]:
        """Changes that set every limit the client gave, or else the usual one."""
        given = [field for field in self.codec.limits if field in self.settings]
        return dict.fromkeys(given or self.codec.limits[-1:], tokens)

    def recall(self) -> Recall:
        body = partial(_spliced, self.encoded, {self.codec.limits[-1]: 1})
        return Recall(self.codec.path, body, len(self.encoded))

    def recall_of_history(self) -> Recall:
        return Recall(self.codec.path, self._history, len(self.encoded))

    def _history(self) -> bytes:
        """The new messages stay, emptied: a template may lay out the old ones by what follows."""
        body = orjson.loads(self.encoded)
        items = body["input" if self.codec.name == "responses" else "messages"]
        for item in reversed(items):
            if item.get("role") == "assistant" or loose.text(item.get("type")).endswith("_call"):
                break
            _empty(item)
        return orjson.dumps({**body, self.codec.limits[-1]: 1})


def read_call(
    codec: Codec, body: dict[str, Any], headers: Mapping[str, str]
) -> tuple[Call, Prompt]:
    """Takes the settings out of `body`. Raises RequestError."""
    settings = {field: body.pop(field) for field in (*_SETTINGS, *codec.limits) if field in body}
    encoded = dump_body(body)
    dump_body(settings)
    if not isinstance(settings.get("stream"), bool | None):
        raise RequestError(400, "invalid_request", "`stream` must be true or false.")
    prompt = codec.read_prompt(body)
    limit = next((settings[f] for f in codec.limits if type(settings.get(f)) in (int, float)), -1)
    batch = body.get("prompt") if codec.name == "completions" else None
    prompts = len(batch) if isinstance(batch, list) and int not in map(type, batch) else 1
    choices = max(1, prompts) * (loose.count(body.get("n_cmpl") or body.get("n")) or 1)
    logprobs = asks_for_logprobs(body)
    # llama-server repeats a prefilled answer in a whole reply, and not in a stream.
    prefilled = bool(prompt.messages) and prompt.messages[-1].role == "assistant"
    plain = choices == 1 and not (logprobs or prefilled or any(map(body.get, _NOT_REBUILDABLE)))
    # A stream that is cut by its limit drops what it held back as the start of a stop string.
    may_lose_text = limit >= 0 and bool(body.get("stop") or body.get("stop_sequences"))
    temperature = body.get("temperature")
    call = Call(
        codec=codec,
        encoded=encoded,
        settings=settings,
        stream=settings.get("stream") is True,
        max_tokens=max(1, int(limit)) if 0 <= limit < 2**31 else None,
        choices=choices,
        temperature=loose.amount(temperature) if type(temperature) in (int, float) else None,
        logprobs=logprobs,
        prefilled=prefilled,
        rebuildable=plain and not may_lose_text,
        continuable=plain and codec.has_timings and not _is_constrained(body),
        teaches=choices == 1 and not body.get("ignore_eos") and not body.get("lora"),
        uses_cache=body.get("cache_prompt") is not False,
        session=_session(body, headers),
    )
    return call, prompt


def _empty(part: dict[str, Any]) -> None:
    for field in part.keys() & {"content", "text", "output"}:
        if isinstance(part[field], str):
            part[field] = "."
        for inner in loose.mappings(part[field]):
            _empty(inner)


def _is_constrained(body: dict[str, Any]) -> bool:
    """A grammar would start over in the middle of the answer."""
    formatted = loose.mapping(body.get("response_format")).get("type") not in (None, "text")
    forced = bool(body.get("tools")) and body.get("tool_choice") not in (None, "auto", "none")
    return (
        formatted
        or forced
        or any(body.get(field) not in (None, "", False) for field in _CONSTRAINTS)
    )


def _session(body: dict[str, Any], headers: Mapping[str, str]) -> str | None:
    hints = [headers[name] for name in _SESSION_HEADERS if name in headers]
    return " ".join(hints) or loose.text(body.get("prompt_cache_key")) or None


def _spliced(body: bytes, settings: Mapping[str, Any]) -> bytes:
    """`body` is never empty, as it holds the prompt."""
    return b"".join((orjson.dumps(settings)[:-1], b",", memoryview(body)[1:])) if settings else body
