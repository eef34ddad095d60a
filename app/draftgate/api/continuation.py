"""Go on with a partial answer on another backend, but only where that cannot corrupt it."""

from dataclasses import dataclass
from typing import Any

import orjson

from draftgate import loose
from draftgate.api.call import Call
from draftgate.api.wire.answer import Partial
from draftgate.engine.client.conversion import REASONING
from draftgate.engine.client.server import Server
from draftgate.engine.client.text import apply_template, tokenize
from draftgate.engine.client.upstream import UpstreamError

_MARK = "draftgate-thought"


@dataclass(frozen=True, slots=True)
class Continuation:
    body: bytes
    tokens: int  # of the partial answer
    remaining: int | None  # that the answer may still use
    checked_on: Server


async def plan_continuation(
    call: Call, partial: Partial | None, server: Server
) -> Continuation | None:
    """None where `server` would not resume exactly where the answer stands.

    Raises UpstreamError where it did not say.
    """
    if not (call.continuable and partial and server.dialect.has_native_routes):
        return None
    original = orjson.loads(call.encoded)
    continued = call.codec.continued(original, partial)
    if continued is None:
        return None
    if is_chat := call.codec.name == "chat":
        continued |= server.dialect.continuing
    try:
        written = (
            await _in_template(server, original, continued, partial) if is_chat else partial.text
        )
        tokens = len(await tokenize(server.upstream, written)) if written else 0
    except UpstreamError as error:
        if error.status is None:
            raise
        return None
    limit = call.max_tokens or max(0, server.args.integer("--n-predict") or 0) or None
    remaining = None if limit is None else limit - tokens
    if not tokens or (remaining is not None and remaining < 1):
        return None
    return Continuation(orjson.dumps(continued), tokens, remaining, server)


async def _in_template(
    server: Server, original: dict[str, Any], continued: dict[str, Any], partial: Partial
) -> str | None:
    """What the continuation adds to the prompt, if that is just the answer so far.

    Builds and templates differ: they refuse a prefill, close the turn, or trim or drop its text.
    """
    before, after = (
        await apply_template(server.upstream, original),
        await apply_template(server.upstream, continued),
    )
    if not before or not after.startswith(before.rstrip()):
        return None
    added = after[len(before if after.startswith(before) else before.rstrip()) :]
    if thought := partial.reasoning.strip():
        last = partial.text or partial.reasoning.lstrip()
        return added if thought in added and added.endswith(last) else None
    if after != before + partial.text:
        ends_there = partial.text.strip() and added.endswith(partial.text)
        return (
            added if ends_there and await _has_an_empty_thought(server, continued, after) else None
        )
    if await apply_template(server.upstream, _thinking(original)) != before:
        # The prompt closes a thought, which b8646 would write into the answer. Such builds are
        # the ones that refuse a prefill while thinking, and then this raises.
        await apply_template(server.upstream, _thinking(continued))
    return partial.text


async def _has_an_empty_thought(server: Server, continued: dict[str, Any], prompt: str) -> bool:
    """Whether the markup before the text is a thought's. Models often skip thinking that way."""
    *earlier, last = continued["messages"]
    marked = {**continued, "messages": [*earlier, {**last, REASONING: _MARK}]}
    head, found, tail = (await apply_template(server.upstream, marked)).rpartition(_MARK)
    return bool(found) and head + tail == prompt


def _thinking(body: dict[str, Any]) -> dict[str, Any]:
    settings = {**loose.mapping(body.get("chat_template_kwargs")), "enable_thinking": True}
    return {**body, "chat_template_kwargs": settings}
