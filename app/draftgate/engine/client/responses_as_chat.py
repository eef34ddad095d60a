"""A /v1/responses request as the chat request that llama-server would make of it."""

from typing import Any

from draftgate import loose
from draftgate.engine.client.conversion import REASONING, Conversion
from draftgate.engine.client.timings import ASK_LIVE_TIMINGS, ASK_PROGRESS

# The server passes every other field on to chat.
_CONVERTED = ("input", "instructions", "tools", "max_output_tokens", "reasoning")
# A request with one of these is not converted, since only the server can honour or refuse it.
_ITS_OWN = ("previous_response_id", "n", "n_cmpl", ASK_PROGRESS, ASK_LIVE_TIMINGS)


class _Unknown(Exception):
    """A shape that llama-server refuses today, and a later build may take."""


def responses_as_chat(body: dict[str, Any], conversion: Conversion) -> dict[str, Any] | None:
    """None for a request that must reach the server as it is."""
    tools = body.get("tools", [])
    if any(map(body.get, _ITS_OWN)) or not isinstance(tools, list):
        return None
    chat = {name: value for name, value in body.items() if name not in _CONVERTED}
    messages = chat["messages"] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": loose.text(body["instructions"])})
    if isinstance(body["input"], str):
        messages.append({"role": "user", "content": body["input"]})
    try:
        turns = [_turn(item) for item in loose.mappings(body["input"])]
    except _Unknown:
        return None
    messages += _joined(turns) if conversion.joins_answer_items else _kept_apart(turns)
    if functions := [_tool(t) for t in loose.mappings(tools) if t.get("type") == "function"]:
        chat["tools"] = functions
    if "max_output_tokens" in body:
        chat["max_tokens"] = body["max_output_tokens"]
    if conversion.passes_effort and "effort" in loose.mapping(body.get("reasoning")):
        chat["reasoning_effort"] = body["reasoning"]["effort"]
    return chat


def _turn(item: dict[str, Any]) -> dict[str, Any]:
    match item:
        case {"role": "user" | "system" | "developer", "content": content}:
            rest = {name: value for name, value in item.items() if name not in ("type", "status")}
            return {**rest, "content": _parts(content, "input_text", "input_image")}
        case {"role": "assistant", "content": content}:
            parts = _parts(content, "input_text", "output_text", "refusal")
            return {"role": "assistant", "content": parts}
        case {"type": "function_call", "call_id": str(id_), "name": str(name), "arguments": str(a)}:
            call = {"function": {"arguments": a, "name": name}, "id": id_, "type": "function"}
            return {"role": "assistant", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": str(id_), "output": output}:
            content = output if isinstance(output, str) else _parts(output, "input_text")
            return {"content": content, "role": "tool", "tool_call_id": id_}
        case {"type": "reasoning", "summary": list(), "content": [{"text": str(thought)}, *_]}:
            return {"role": "assistant", "content": [], REASONING: thought}
    raise _Unknown


def _joined(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The items of one answer make one message."""
    messages: list[dict[str, Any]] = []
    for turn in turns:
        if not (messages and messages[-1]["role"] == turn["role"] == "assistant"):
            messages.append(turn)
            continue
        for field, value in turn.items():
            if isinstance(value, list):
                messages[-1].setdefault(field, []).extend(value)
            else:
                messages[-1][field] = value
    return messages


def _kept_apart(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Reasoning goes with the call that follows it, and is dropped where none does.

    Of several calls after reasoning, only the last is kept. That is what ik_llama.cpp does, and
    the prompt must be the one that it would have made.
    """
    messages: list[dict[str, Any]] = []
    for turn in turns:
        if "tool_calls" in turn and messages and REASONING in messages[-1]:
            turn[REASONING] = messages.pop()[REASONING]
        messages.append(turn)
    return [turn for turn in messages if not (REASONING in turn and turn.get("content") == [])]


def _parts(content: object, *allowed: str) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"text": content, "type": "text"}]
    if not isinstance(content, list):
        raise _Unknown
    if any(loose.mapping(part).get("type") not in allowed for part in content):
        raise _Unknown
    return list(map(_part, content))


def _part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return {"text": text, "type": "text"}
        case {"type": "input_image", "image_url": url}:
            return {"image_url": {"url": url}, "type": "image_url"}
        case {"type": "refusal", "refusal": str(refusal)}:
            return {"refusal": refusal, "type": "refusal"}
    raise _Unknown


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {name: value for name, value in tool.items() if name != "type"}
    return {"type": "function", "function": {**function, "strict": tool.get("strict", True)}}
