"""A /v1/messages request as the chat request that llama-server would make of it."""

from collections.abc import Iterator
from typing import Any

import orjson

from draftgate import loose
from draftgate.engine.client.conversion import REASONING, THINKING_BUDGET, Conversion

# The server drops every other field.
_KEPT = ("model", "stream", "temperature", "top_p", "top_k")
_TEMPLATE_SETTINGS = "chat_template_kwargs"
_USUAL_LIMIT, _USUAL_BUDGET = 4096, 10_000
_TOOL_CHOICES = {"auto": "auto", "any": "required", "tool": "required"}


def messages_as_chat(body: dict[str, Any], conversion: Conversion) -> dict[str, Any]:
    kept = (*_KEPT, _TEMPLATE_SETTINGS) if conversion.passes_template_settings else _KEPT
    chat = {field: body[field] for field in kept if field in body}
    chat["max_tokens"] = body.get("max_tokens", _USUAL_LIMIT)
    chat["messages"] = [turn for each in body["messages"] for turn in _turns(each, conversion)]
    if (system := body.get("system")) is not None:
        text = loose.text(system) or "".join(_fields(system, "text"))
        chat["messages"].insert(0, {"role": "system", "content": text})
    if isinstance(body.get("tools"), list):
        chat["tools"] = [_tool(loose.mapping(tool)) for tool in body["tools"]]
    if choice := _TOOL_CHOICES.get(loose.text(loose.mapping(body.get("tool_choice")).get("type"))):
        chat["tool_choice"] = choice
    if "stop_sequences" in body:
        chat["stop"] = body["stop_sequences"]
    if (thinking := loose.mapping(body.get("thinking"))).get("type") == "enabled":
        chat[THINKING_BUDGET] = thinking.get("budget_tokens", _USUAL_BUDGET)
    return chat


def _turns(message: dict[str, Any], conversion: Conversion) -> Iterator[dict[str, Any]]:
    """The message itself, and then one for each tool result in it."""
    if not isinstance(message.get("content"), list):
        if "content" in message or message["role"] != "assistant":
            yield message
        return
    blocks = loose.mappings(message["content"])
    more = {
        "tool_calls": [_call(block) for block in blocks if block.get("type") == "tool_use"],
        REASONING: "".join(_fields(blocks, "thinking")),
    }
    if (parts := _parts(blocks)) or any(more.values()):
        given = {field: value for field, value in more.items() if value}
        yield {"role": message["role"], "content": parts or "", **given}
    yield from (_result(b, conversion) for b in blocks if b.get("type") == "tool_result")


def _fields(blocks: object, kind: str) -> list[str]:
    return [loose.text(b.get(kind)) for b in loose.mappings(blocks) if b.get("type") == kind]


def _parts(blocks: object) -> list[dict[str, Any]]:
    parts = []
    for block in loose.mappings(blocks):
        if block.get("type") == "text":
            parts.append(block)
        elif block.get("type") == "image" and (url := _url(loose.mapping(block.get("source")))):
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def _url(source: dict[str, Any]) -> str:
    if source.get("type") != "base64":
        return loose.text(source.get("url"))
    kind = loose.text(source.get("media_type")) or "image/jpeg"
    return f"data:{kind};base64,{loose.text(source.get('data'))}"


def _call(block: dict[str, Any]) -> dict[str, Any]:
    given = block.get("input")
    arguments = orjson.dumps({} if given is None else given).decode()
    function = {"name": loose.text(block.get("name")), "arguments": arguments}
    return {"id": loose.text(block.get("id")), "type": "function", "function": function}


def _result(block: dict[str, Any], conversion: Conversion) -> dict[str, Any]:
    call_id, content = loose.text(block.get("tool_use_id")), block.get("content")
    if not isinstance(content, str):
        content = _parts(content)
        if not conversion.passes_result_images or all(part["type"] == "text" for part in content):
            content = "".join(_fields(content, "text"))
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    named = {field: loose.text(tool.get(field)) for field in ("name", "description")}
    return {"type": "function", "function": {**named, "parameters": tool.get("input_schema", {})}}
