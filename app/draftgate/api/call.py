"""A routed request: parsed once, and written out for each attempt."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import orjson

from draftgate import loose
from draftgate.api.wire.answer import Answer
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.codec import Codec, is_from_the_model
from draftgate.api.wire.message_events import MessageEvents
from draftgate.api.wire.outline import outline_of
from draftgate.api.wire.quirks import mend_quirks
from draftgate.api.wire.response_events import ResponseEvents
from draftgate.api.wire.system_messages import may_be_refused, mended
from draftgate.api.wire.translation import Translated
from draftgate.engine.client.conversion import Conversion
from draftgate.engine.client.messages_as_chat import messages_as_chat
from draftgate.engine.client.responses_as_chat import responses_as_chat
from draftgate.engine.client.server import Server
from draftgate.engine.client.system_roles import Refused, refused_by
from draftgate.engine.client.timings import ASK_LIVE_TIMINGS, ASK_PROGRESS
from draftgate.engine.dialects import Dialect
from draftgate.errors import RequestError
from draftgate.policy.prompts.prompt import Prompt
from draftgate.pool.cache.caches import Recall
from draftgate.pool.cache.differences import Outline

MAX_CONTAINERS = 1_000_000  # each costs some twenty times its text in memory
_TOO_DEEP = "The request is nested more than 250 levels deep. Flatten it."
# The fields that differ between attempts. The rest of the body is written only once.
_SETTINGS = ("model", "stream", "stream_options", ASK_PROGRESS, ASK_LIVE_TIMINGS)
# With one of these, a stream does not hold all that the whole reply would.
_NOT_REBUILDABLE = ("echo", "verbose", "return_tokens", "best_of", "background")
_CONSTRAINTS = ("grammar", "json_schema", "grammar_triggers", "continue_final_message")
_SESSION_HEADERS = (
    *("x-claude-code-session-id", "x-claude-code-agent-id"),
    *("thread-id", "thread_id", "session-id", "session_id", "x-session-id", "x-session-affinity"),
    *("x-openwebui-chat-id", "x-conversation-id"),
)
_AS_CHAT = {"messages": messages_as_chat, "responses": responses_as_chat}
_EVENT_WRITERS = {"messages": MessageEvents, "responses": ResponseEvents}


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
    teaches: bool  # its speed is typical enough to learn from
    uses_cache: bool
    session: str | None  # the client's own name for the conversation
    has_stop_sequences: bool
    may_be_refused: bool  # by a strict template, for its system messages
    echoed: dict[str, orjson.Fragment]  # fields that its reply must repeat
    outline: Outline | None = None
    _as_chat: "dict[Conversion, Call | None]" = field(default_factory=dict)
    _mended: "dict[Refused, Call]" = field(default_factory=dict)

    @property
    def model(self) -> str | None:
        return loose.text(self.settings.get("model")) or None

    @property
    def wants_usage(self) -> bool:
        return loose.mapping(self.settings.get("stream_options")).get("include_usage") is True

    async def mended_for(self, server: Server) -> "Call":
        """Itself, unless that server's template refuses such system messages as it has."""
        if not self.may_be_refused or (refused := await refused_by(server)) == Refused():
            return self
        if refused not in self._mended:
            encoded = dump_body(mended(self.codec, orjson.loads(self.encoded), refused))
            self._mended[refused] = replace(self, encoded=encoded, _as_chat={}, _mended={})
        return self._mended[refused]

    def form_for(self, dialect: Dialect, *, toggled: bool) -> "Call":
        """What to send: its form in chat, unless only its own API can give the right reply.

        /v1/messages drops the toggle, which matters more than the name of a stop sequence.
        """
        conversion = dialect.conversion
        if self.codec.name not in _AS_CHAT or not dialect.has_native_routes:
            return self
        if self.has_stop_sequences and conversion.names_stop_strings and not toggled:
            return self
        if conversion not in self._as_chat:
            self._as_chat[conversion] = self._convert(conversion)
        return self._as_chat[conversion] or self

    def _convert(self, conversion: Conversion) -> "Call | None":
        chat = _AS_CHAT[self.codec.name](orjson.loads(self.encoded) | self.settings, conversion)
        if chat is None:
            return None
        return _describe(Chat(), chat | {"stream_options": {"include_usage": True}}, {})

    def answer(self) -> Answer:
        answer = self.codec.answer(streamed=self.stream, choices=self.choices)
        answer.echoed = self.echoed
        return answer

    def translated(self, answer: Answer, dialect: Dialect) -> Answer:
        """Takes the backend's reply to its chat form, and writes it into `answer`."""
        return Translated(answer, _EVENT_WRITERS[self.codec.name](dialect.conversion))

    def encode(self, changes: Mapping[str, Any], body: bytes | None = None) -> bytes:
        return _spliced(body or self.encoded, {**self.settings, **changes})

    def limited_to(self, tokens: int) -> dict[str, int]:
        """Changes that set every limit the client gave, or else the usual one."""
        given = [name for name in self.codec.limits if name in self.settings]
        return dict.fromkeys(given or self.codec.limits[-1:], tokens)

    def recall(self) -> Recall:
        """A request for one token, which puts this prompt into a backend's cache."""
        body = partial(_spliced, self.encoded, {self.codec.limits[-1]: 1})
        return Recall(self.codec.path, body, len(self.encoded))

    def recall_of_history(self) -> Recall:
        return Recall(self.codec.path, self._history, len(self.encoded))

    def _history(self) -> bytes:
        """The new messages stay, emptied: a template may lay out the old ones by what follows."""
        body = orjson.loads(self.encoded)
        items = body[self.codec.history_field]
        for item in reversed(items):
            if is_from_the_model(item):
                break
            _empty(item)
        return orjson.dumps({**body, self.codec.limits[-1]: 1})


def parse_body(raw: bytes) -> dict[str, Any]:
    """The body without the settings that are the gateway's own."""
    if len(raw) > 2 * MAX_CONTAINERS and raw.count(b"[") + raw.count(b"{") > MAX_CONTAINERS:
        message = f"The request holds more than {MAX_CONTAINERS:,} brackets and braces. Send less."
        raise RequestError(413, "request_too_large", message)
    try:
        body = orjson.loads(raw.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        invalid = f"The body is not valid JSON: {error}."
        message = _TOO_DEEP if "depth" in error.msg or "recursion" in error.msg else invalid
        raise RequestError(400, "invalid_json", message) from None
    if not isinstance(body, dict):
        raise RequestError(400, "invalid_json", "The body must be a JSON object.")
    if not isinstance(body.get("model"), str | None):
        raise RequestError(400, "invalid_request", "`model` must be a string.")
    for name in [key for key in body if key.startswith(("speculative", "id_slot"))]:
        if name in ("speculative", "id_slot") or name.startswith("speculative."):
            del body[name]
    return body


def dump_body(body: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError:
        raise RequestError(400, "invalid_json", _TOO_DEEP) from None


def asks_for_logprobs(body: dict[str, Any]) -> bool:
    include = body.get("include")
    included = isinstance(include, list) and "message.output_text.logprobs" in include
    return included or any(map(body.get, ("logprobs", "top_logprobs", "n_probs")))


def read_call(
    codec: Codec, body: dict[str, Any], headers: Mapping[str, str]
) -> tuple[Call, Prompt]:
    """Takes the settings out of `body`. Raises RequestError."""
    mend_quirks(codec, body)
    call = _describe(codec, body, headers)
    if not isinstance(call.settings.get("stream"), bool | None):
        raise RequestError(400, "invalid_request", "`stream` must be true or false.")
    prompt = codec.read_prompt(body)
    call.outline = outline_of(codec, body, prompt, headers)
    return call, prompt


def _describe(codec: Codec, body: dict[str, Any], headers: Mapping[str, str]) -> Call:
    settings = {name: body.pop(name) for name in (*_SETTINGS, *codec.limits) if name in body}
    encoded = dump_body(body)
    dump_body(settings)
    limit = next((settings[f] for f in codec.limits if type(settings.get(f)) in (int, float)), -1)
    batch = body.get("prompt") if codec.name == "completions" else None
    prompts = len(batch) if isinstance(batch, list) and int not in map(type, batch) else 1
    choices = max(1, prompts) * (loose.count(body.get("n_cmpl") or body.get("n")) or 1)
    logprobs = asks_for_logprobs(body)
    # llama-server repeats a prefilled answer in a whole reply, and not in a stream.
    items = body.get(codec.history_field)
    prefilled = isinstance(items, list) and any(map(is_from_the_model, loose.mappings(items[-1:])))
    plain = choices == 1 and not (logprobs or prefilled or any(map(body.get, _NOT_REBUILDABLE)))
    # A stream that is cut by its limit drops what it held back as the start of a stop string.
    may_lose_text = limit >= 0 and bool(body.get("stop") or body.get("stop_sequences"))
    temperature = body.get("temperature")
    return Call(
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
        has_stop_sequences=codec.name == "messages" and bool(body.get("stop_sequences")),
        may_be_refused=may_be_refused(codec, body),
        echoed={k: orjson.Fragment(dump_body(v)) for k, v in codec.echoed(body | settings).items()},
    )


def _empty(part: dict[str, Any]) -> None:
    for name in part.keys() & {"content", "text", "output"}:
        if isinstance(part[name], str):
            part[name] = "."
        for inner in loose.mappings(part[name]):
            _empty(inner)


def _is_constrained(body: dict[str, Any]) -> bool:
    """A grammar would start over in the middle of the answer."""
    formatted = loose.mapping(body.get("response_format")).get("type") not in (None, "text")
    forced = bool(body.get("tools")) and body.get("tool_choice") not in (None, "auto", "none")
    return (
        formatted or forced or any(body.get(name) not in (None, "", False) for name in _CONSTRAINTS)
    )


def _session(body: dict[str, Any], headers: Mapping[str, str]) -> str | None:
    hints = [headers[name] for name in _SESSION_HEADERS if name in headers]
    return " ".join(hints) or loose.text(body.get("prompt_cache_key")) or None


def _spliced(body: bytes, settings: Mapping[str, Any]) -> bytes:
    """`body` is never empty, as it holds the prompt."""
    return b"".join((orjson.dumps(settings)[:-1], b",", memoryview(body)[1:])) if settings else body
