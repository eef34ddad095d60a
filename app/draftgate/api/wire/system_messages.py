"""Put system and developer messages into a form that a strict template takes.

No later message moves to the front, so each turn's prompt still begins with the one before.
The request stays in its own API, so that its token count and its prompt agree.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any

from draftgate import loose
from draftgate.api.wire.codec import SYSTEM_ROLES, Codec
from draftgate.engine.client.system_roles import Refused

Item = dict[str, Any]


def may_be_refused(codec: Codec, body: dict[str, Any]) -> bool:
    """Whether it has more than the one system message at its start that any template takes."""
    items = [*_in_its_field(codec, body), *loose.mappings(body.get(codec.history_field))]
    return any(
        _is_system(item) and (place > 0 or item["role"] != "system")
        for place, item in enumerate(items)
    )


def mended(codec: Codec, body: dict[str, Any], refused: Refused) -> dict[str, Any]:
    """For a body that `may_be_refused`."""
    body, items = dict(body), loose.mappings(body[codec.history_field])
    if refused.developer:
        items = [{**item, "role": "system"} if _is_system(item) else item for item in items]
    leading = list(takewhile(_is_system, items))
    rest = items[len(leading) :]
    if refused.several and len(several := _in_its_field(codec, body) + leading) > 1:
        body.pop(codec.system_field, None)
        leading = [_merged(codec, "system", several)]
    if refused.later:
        rest = list(_as_user_text(codec, _after_results(rest)))
    return body | {codec.history_field: leading + rest}


def _in_its_field(codec: Codec, body: dict[str, Any]) -> list[Item]:
    """The system prompt of an API that has a field for it. llama-server joins its blocks so."""
    given = body.get(codec.system_field) if codec.system_field else None
    # It makes an empty system message of `"instructions": null`.
    if given is None and not (codec.name == "responses" and codec.system_field in body):
        return []
    blocks = "".join(loose.text(block.get("text")) for block in loose.mappings(given))
    return [{"role": "system", "content": loose.text(given) or blocks}]


def _after_results(items: list[Item]) -> Iterator[Item]:
    """A system message that stands between a tool call and its result goes after the result."""
    waiting: list[Item] = []
    follows_a_call = False
    for item in items:
        if _is_system(item):
            waiting.append(item)
            continue
        is_call = loose.text(item.get("type")).endswith("_call")
        if not (_is_result(item) or (is_call and follows_a_call)):
            yield from waiting
            waiting.clear()
        follows_a_call = is_call
        yield item
    yield from waiting


def _as_user_text(codec: Codec, items: Iterable[Item]) -> Iterator[Item]:
    """Each joins the user's messages beside it, since some templates want roles to alternate."""
    for _, group in groupby(items, _is_text_for_the_model):
        run = list(group)
        yield from [_merged(codec, "user", run)] if any(map(_is_system, run)) else run


def _merged(codec: Codec, role: str, items: list[Item]) -> Item:
    """Text as a string and as one part must give the same prompt: clients switch between them."""
    parts: list[Item] = []
    for item in items:
        content, gap = item.get("content"), "\n\n"
        if isinstance(content, str):
            content = [{"type": codec.text_part, "text": content}] if content else []
        for part in loose.mappings(content):
            if parts and parts[-1].get("type") == part.get("type") == codec.text_part:
                text = loose.text(parts[-1].get("text")) + gap + loose.text(part.get("text"))
                parts[-1] = {"type": codec.text_part, "text": text}
            else:
                parts.append(part)
            gap = "\n"
    if all(part.get("type") == codec.text_part for part in parts):
        return {"role": role, "content": loose.text(parts[0].get("text")) if parts else ""}
    return {"role": role, "content": parts}


def _is_system(item: Item) -> bool:
    return item.get("role") in SYSTEM_ROLES


def _is_text_for_the_model(item: Item) -> bool:
    return _is_system(item) or (item.get("role") == "user" and not _is_result(item))


def _is_result(item: Item) -> bool:
    blocks = loose.mappings(item.get("content"))
    return (
        item.get("role") == "tool"
        or loose.text(item.get("type")).endswith("_output")
        or any(block.get("type") == "tool_result" for block in blocks)
    )
