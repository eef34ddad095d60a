"""An agent's request, and what the gateway recorded of it."""

from tests.support.apis import request_for


def ask(gateway, path, text, limit=None, **fields):
    return gateway.http.post(path, json=request_for(path, text, limit, **{"stream": True} | fields))


def drafts_of(gateway):
    return [attempt["drafted_tokens"] for attempt in gateway.requests()[0]["attempts"]]
