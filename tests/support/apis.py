"""One request in each of the four routed APIs, and what their replies say."""

import json
import re

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PATHS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
AGENT_PATHS = (RESPONSES, MESSAGES)


def request_for(path, text, limit=None, **fields):
    messages = [{"role": "user", "content": text}]
    body = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}.get(path)
    body = body or {"messages": messages}
    if limit is not None:
        body["max_output_tokens" if path == RESPONSES else "max_tokens"] = limit
    return body | fields


def events(stream):
    """The data of each frame, parsed unless it is [DONE]."""
    lines = [line[5:].strip() for line in stream.split("\n") if line.startswith("data:")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def streamed_text(stream):
    pieces = []
    for event in (event for event in events(stream) if event != "[DONE]"):
        for choice in event.get("choices", ()):
            pieces.append(choice.get("text") or choice.get("delta", {}).get("content") or "")
        if event.get("type") == "response.output_text.delta":
            pieces.append(event["delta"])
        elif event.get("type") == "content_block_delta":
            pieces.append(event["delta"].get("text", ""))
    return "".join(pieces).strip()


def arguments_in(stream):
    """Those of all its tool calls, joined."""
    pieces = []
    for event in (event for event in events(stream) if event != "[DONE]"):
        for choice in event.get("choices", ()):
            calls = choice["delta"].get("tool_calls", ())
            pieces += [call["function"].get("arguments", "") for call in calls]
        if event.get("type") == "response.function_call_arguments.delta":
            pieces.append(event["delta"])
        elif event.get("type") == "content_block_delta":
            pieces.append(event["delta"].get("partial_json", ""))
    return "".join(pieces)


def comparable(response):
    """A reply without what may differ between two runs: ids, times and the model's name.

    One of /v1/responses is also without what the gateway adds to llama-server's.
    """
    kind = response.headers["content-type"].partition(";")[0]
    if kind == "text/event-stream" and response.text.startswith("event: response."):
        kept = [event for event in events(response.text) if not is_added(event)]
        return response.status_code, kind, _blanked(_as_the_server_tells_it(kept))
    if kind == "application/json" and '"object":"response"' in response.text.replace(" ", ""):
        return response.status_code, kind, _blanked(_as_the_server_tells_it(response.json()))
    if kind != "text/event-stream":
        return response.status_code, kind, _blanked(response.json())
    names = [line for line in response.text.split("\n") if line.startswith("event:")]
    return response.status_code, kind, names, _blanked(events(response.text))


_VARYING = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "model", "timings"}


_ADDED = {
    *("sequence_number", "output_index", "content_index", "logprobs", "annotations", "model"),
    *("created_at", "tools", "tool_choice", "parallel_tool_calls", "incomplete_details"),
    *("output_tokens_details", "cache_write_tokens"),
}
_UNCUT = {"incomplete": "completed", "response.incomplete": "response.completed"}


def is_added(event):
    kinds = ("response.reasoning_text.done", "response.function_call_arguments.done")
    return event.get("type") in kinds or event.get("part", {}).get("type") == "reasoning_text"


def _as_the_server_tells_it(value):
    if isinstance(value, dict):
        kept = ((k, v) for k, v in value.items() if k not in _ADDED and (k, v) != ("output", []))
        return {k: _as_the_server_tells_it(v) for k, v in kept}
    if isinstance(value, list):
        return list(map(_as_the_server_tells_it, value))
    return _UNCUT.get(value, value)


def _blanked(value):
    if isinstance(value, dict):
        return {k: "..." if k in _VARYING else _blanked(v) for k, v in value.items()}
    return [_blanked(item) for item in value] if isinstance(value, list) else value


def error_of(response, status):
    """The message of one of the gateway's own errors, which has the shape of the API called."""
    assert response.status_code == status, response.text
    body = response.json()
    if response.request.url.path.startswith(MESSAGES):
        assert body["type"] == "error"
        assert set(body["error"]) == {"type", "message"}
    else:
        assert set(body) == {"error"}
        assert set(body["error"]) == {"message", "type", "param", "code"}
    return body["error"]["message"]


def said_in(stream):
    """The reasoning and the text of a /v1/messages or /v1/responses stream, if it is well formed.

    It has one start and one end, and each part opens once, is written to, and closes once.
    """
    seen = [event for event in events(stream) if event["type"] != "ping"]
    assert re.findall("^event: (?!ping)(.*)", stream, re.MULTILINE) == [e["type"] for e in seen]
    return _in_a_message(seen) if seen[0]["type"] == "message_start" else _in_a_response(seen)


def _in_a_message(seen):
    _, *middle, delta, stop = seen
    assert (delta["type"], stop["type"]) == ("message_delta", "message_stop")
    kinds, said, is_open = [], {"thinking": "", "text": ""}, set()
    for event in middle:
        index = event["index"]
        if event["type"] == "content_block_start":
            assert index == len(kinds)
            kinds.append(event["content_block"]["type"])
            is_open.add(index)
        elif event["type"] == "content_block_stop":
            is_open.remove(index)
        else:
            assert index in is_open
            for kind in said.keys() & event["delta"].keys():
                assert kinds[index] == kind
                said[kind] += event["delta"][kind]
    assert not is_open and all(kinds.count(kind) <= 1 for kind in said)
    return said["thinking"], said["text"]


def _in_a_response(seen):
    created, *middle, completed = seen
    assert created["type"] == "response.created"
    assert completed["type"] in ("response.completed", "response.incomplete")
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    assert len({event["response"]["id"] for event in seen if "response" in event}) == 1
    written, done = {}, []
    for event in middle:
        assert event["type"] != "response.created"
        if event["type"] == "response.output_item.added":
            item = event["item"]
            written[item.get("id") or item["call_id"]] = ""
        elif event["type"] == "response.output_item.done":
            done.append(event["item"])
        elif event["type"].endswith(".delta"):
            written[event["item_id"]] += event["delta"]
    assert completed["response"]["output"] == done
    texts = [
        item["content"][0]["text"] if "content" in item else item["arguments"] for item in done
    ]
    assert texts == list(written.values())
    kinds = [item["type"] for item in done]
    assert kinds.count("reasoning") <= 1 >= kinds.count("message")
    by_kind = dict(zip(kinds, texts, strict=True))
    return by_kind.get("reasoning", ""), by_kind.get("message", "")


def usage_in(stream):
    """The prompt's tokens and the answer's, as such a stream gives them."""
    seen = [event for event in events(stream) if event["type"] != "ping"]
    if "response" in seen[-1]:
        usage = seen[-1]["response"]["usage"]
        assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
        return usage["input_tokens"], usage["output_tokens"]
    usage = seen[0]["message"]["usage"]
    prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
    return prompt, seen[-2]["usage"]["output_tokens"]
