"""The tokenizer and the chat template. A word with the space before it is one token."""

import json
import re
import zlib

from .web import HttpError, to_json

ASSISTANT = "<|assistant|>\n"
THINKING, THOUGHT = "<|think|>", "<|thought|>"
_TOKEN = re.compile(r"<\|\w+\|>| ?[^\s<]{1,24}|\s|<")
_pieces = {}
_SHORT = 2**31

tokenize = _TOKEN.findall


def token_id(piece):
    """A short piece can be read from its id, so that another process knows it too."""
    if len(encoded := piece.encode(errors="replace")) < 7:
        return _SHORT + int.from_bytes(encoded, "little")
    number = zlib.crc32(encoded) >> 1
    _pieces[number] = piece
    return number


def detokenize(ids):
    return "".join(map(_piece, ids))


def _piece(number):
    if number < _SHORT:
        return _pieces.get(number, f" t{number}")
    return (number - _SHORT).to_bytes(6, "little").rstrip(b"\0").decode()


def text_of(content):
    """A string, or the parts that any of the APIs use."""
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        key = next((key for key in ("text", "content", "output") if key in content), None)
        return text_of(content[key]) if key else f"[{content.get('type')}]"
    return content if isinstance(content, str) else ""


def raw_prompt(body):
    prompt = body.get("prompt")
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list) or not prompt:
        raise HttpError(400, '"prompt" must be a string or a list of tokens')
    return "".join(part if isinstance(part, str) else detokenize([part]) for part in prompt)


def messages_of(body):
    if "messages" not in body:
        raise HttpError(400, "'messages' is required")
    messages = body["messages"]
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise HttpError(400, "Expected 'messages' to be an array")
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    return system + messages


def input_of(body):
    """The messages of a /v1/responses request."""
    items = body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise HttpError(400, "'input' is required")
    roles = {"function_call": "assistant", "function_call_output": "tool"}
    messages = [
        {"role": item.get("role") or roles.get(item.get("type")), "content": text_of(item)}
        for item in items
        if item.get("type") != "reasoning"
    ]
    return messages_of({"messages": messages, "system": body.get("instructions")})


def _calls(message):
    for call in message.get("tool_calls") or ():
        try:
            json.loads(call["function"].get("arguments") or "{}")
        except ValueError:
            raise HttpError(500, "Failed to parse tool call arguments as JSON") from None
    return to_json(message["tool_calls"]) if message.get("tool_calls") else ""


def render(messages, tools, continues=True, goes_on_thinking=True):
    """The prompt, and the trailing assistant text that it continues, or None."""
    roles = [message.get("role") for message in messages]
    partial, thought = None, ""
    if continues and roles[-1:] == ["assistant"]:
        if roles[-2:-1] == ["assistant"]:
            raise HttpError(400, "Cannot have 2 or more assistant messages at the end of the list.")
        *messages, last = messages
        partial = text_of(last.get("content"))
        if reasoning := last.get("reasoning_content"):
            if not goes_on_thinking:
                raise HttpError(400, "Assistant response prefill is incompatible with thinking.")
            thought = f"{THINKING}{reasoning}{THOUGHT if partial else ''}"
    turns = [f"<|tools|>\n{to_json(tools)}<|end|>\n"] if tools else []
    for message in messages:
        text = text_of(message.get("content")) + _calls(message)
        turns.append(f"<|{message.get('role')}|>\n{text}<|end|>\n")
    return "".join(turns) + ASSISTANT + thought + (partial or ""), partial
