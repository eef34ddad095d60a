"""One request in each of the four routed APIs, and what their replies say."""

import json

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
PATHS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)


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


def comparable(response):
    """A reply without what may differ between two runs: ids, times and the model's name."""
    kind = response.headers["content-type"].partition(";")[0]
    if kind != "text/event-stream":
        return response.status_code, kind, _blanked(response.json())
    names = [line for line in response.text.split("\n") if line.startswith("event:")]
    return response.status_code, kind, names, _blanked(events(response.text))


_VARYING = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "model", "timings"}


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
