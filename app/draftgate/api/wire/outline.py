"""A hash of each part of a request, which later shows what change cost its conversation's cache."""

from collections.abc import Mapping
from itertools import dropwhile
from typing import Any

import orjson

from draftgate import loose
from draftgate.api.wire.codec import SYSTEM_ROLES, Codec
from draftgate.engine.client.conversion import REASONING
from draftgate.policy.prompts.prompt import Prompt
from draftgate.pool.cache.differences import Item, Outline

# Any other role is the client's own text, which the status must not show.
_ROLES = frozenset({*SYSTEM_ROLES, "user", "assistant", "tool"})


def outline_of(
    codec: Codec, body: dict[str, Any], prompt: Prompt, headers: Mapping[str, str]
) -> Outline:
    """A prompt that is one text has no items."""
    given = enumerate(loose.mappings(body.get(codec.history_field)))
    messages, thought = iter(prompt.messages if codec.name != "completions" else ()), ""
    items = []
    for index, raw in dropwhile(lambda each: each[1].get("role") in SYSTEM_ROLES, given):
        if codec.name == "responses" and raw.get("type") == "reasoning":
            thought += "".join(
                loose.text(p.get("text")) for p in loose.mappings(raw.get("content"))
            )
        elif message := next(messages, None):
            role = message.role if message.role in _ROLES else "other"
            thought += _thought_in(raw) if role == "assistant" else ""
            asks = role == "user" and not _only_results(raw)
            items.append(Item(index, role, hash(message), hash(thought) if thought else 0, asks))
            thought = ""
    # A template writes a tool's keys in the order given.
    tools = ({**tool, "cache_control": None} for tool in loose.mappings(body.get("tools")))
    hashes = [hash(orjson.dumps(tool)) for tool in tools]
    return Outline(hashes, hash(prompt.head), items, headers.get("user-agent", "")[:100])


def _thought_in(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, str) and content.startswith("<think>"):
        return content.partition("</think>")[0]
    blocks = (loose.text(block.get("thinking")) for block in loose.mappings(content))
    return loose.text(message.get(REASONING)) or "".join(blocks)


def _only_results(message: dict[str, Any]) -> bool:
    parts = loose.mappings(message.get("content"))
    return bool(parts) and all(part.get("type") == "tool_result" for part in parts)
