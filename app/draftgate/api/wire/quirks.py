"""What single clients send that a local model should not see. Every route mends it here."""

import re
from typing import Any

from draftgate import loose
from draftgate.api.wire.codec import SYSTEM_ROLES, Codec

# A proxy may have joined it to the text that follows, with or without a line break.
_BLOCK = re.compile(r"x-anthropic-billing-header:(?: *+[\w-]++=[^;\s]*+;?)*+\s*")


def mend_quirks(codec: Codec, body: dict[str, Any]) -> None:
    _drop_billing_block(codec, body)


def _drop_billing_block(codec: Codec, body: dict[str, Any]) -> None:
    """It opens Claude Code's system prompt and keeps changing, so no cache would reach past it."""
    if codec.system_field and codec.system_field in body:
        body[codec.system_field] = _without(body[codec.system_field])
    for message in loose.mappings(body.get(codec.history_field)):
        if message.get("role") not in SYSTEM_ROLES:
            break
        if "content" in message:
            message["content"] = _without(message["content"])


def _without(content: object) -> object:
    if isinstance(content, str):
        return content[found.end() :] if (found := _BLOCK.match(content)) else content
    if not isinstance(content, list):
        return content
    parts = []
    for part in content:
        text = loose.text(loose.mapping(part).get("text"))
        if not (found := _BLOCK.match(text)):
            parts.append(part)
        elif rest := text[found.end() :]:
            parts.append({**part, "text": rest})
    return parts if parts or not content else ""
