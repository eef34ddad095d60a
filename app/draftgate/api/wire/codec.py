"""What the relay needs to know of a wire format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import orjson

from draftgate import loose
from draftgate.api.wire.answer import Answer, Partial
from draftgate.errors import RequestError
from draftgate.policy.prompts.prompt import Message, Prompt

_MEDIA = frozenset({"image_url", "image", "input_image", "input_audio"})
SYSTEM_ROLES = ("system", "developer")


class Codec(ABC):
    name: ClassVar[str]
    path: ClassVar[str]
    # The fields that limit an answer's length, the one that llama-server prefers first.
    limits: ClassVar[tuple[str, ...]]
    answer: ClassVar[type[Answer]]
    has_timings: ClassVar[bool] = False  # and prefill progress, and `stream_options`
    history_field: ClassVar[str] = "messages"
    system_field: ClassVar[str] = ""  # where the system prompt is not among the messages
    text_part: ClassVar[str] = "text"  # the type of a user's content part

    @abstractmethod
    def read_prompt(self, body: dict[str, Any]) -> Prompt:
        """Raises RequestError where the request has no prompt."""

    def echoed(self, body: dict[str, Any]) -> dict[str, Any]:
        """The fields of a request that its reply must repeat."""
        return {}

    def continued(self, body: dict[str, Any], partial: Partial) -> dict[str, Any] | None:
        """The request that goes on from a partial answer, if the format has one."""
        return None


def required_list(body: dict[str, Any], field: str) -> list[dict[str, Any]]:
    items = body.get(field)
    if not isinstance(items, list) or not items or not all(isinstance(i, dict) for i in items):
        raise invalid(f"`{field}` must be a list of objects, not empty.")
    return items


def invalid(message: str) -> RequestError:
    """For shapes to which llama-server answers 500, which clients would retry."""
    return RequestError(400, "invalid_request", message)


def is_from_the_model(item: dict[str, Any]) -> bool:
    return item.get("role") == "assistant" or loose.text(item.get("type")).endswith("_call")


def read_message(message: dict[str, Any], prompt: Prompt) -> Message:
    role, text = message.get("role"), text_of(message.get("content"), prompt)
    if not isinstance(role, str):
        raise invalid("Every message needs a `role`, as a string.")
    if role == "assistant" and text.startswith("<think>") and "</think>" in text:
        text = text.partition("</think>")[2].lstrip()
    return Message(role, text)


def canonical_json(value: object) -> str:
    """The same text for the same JSON, whatever the order of its keys."""
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()


def text_of(content: object, prompt: Prompt) -> str:
    """Content as a string or as parts, without its reasoning. Images are counted in `prompt`."""
    if isinstance(content, str):
        return content
    texts = []
    for part in loose.mappings(content):
        kind, text = loose.text(part.get("type")), loose.text(part.get("text"))
        if kind in _MEDIA:
            prompt.images += 1
            source = canonical_json(part.get(kind) or part.get("source") or part.get("image_url"))
            texts.append(f"[{hash(source)}]")
        elif kind == "tool_use":
            texts.append(loose.text(part.get("name")) + canonical_json(part.get("input")))
        elif kind == "tool_result":
            texts.append(text_of(part.get("content"), prompt))
        elif kind == "text" and not isinstance(part.get("text"), str):
            raise invalid("A content part of type `text` needs `text`, as a string.")
        else:
            texts.append(text)
    return "".join(texts)


def assemble(prompt: Prompt, tools: object, system: str, messages: Iterable[Message]) -> Prompt:
    described = [
        {key: value for key, value in tool.items() if key != "cache_control"}
        for tool in loose.mappings(tools)
    ]
    head = [canonical_json(described) if described else "", system]
    for message in messages:
        if message.role in SYSTEM_ROLES and not prompt.messages:
            head.append(message.text)
        else:
            prompt.messages.append(message)
    prompt.head, prompt.tools = "".join(head), bool(described)
    return prompt
