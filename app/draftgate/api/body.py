"""A request's JSON body, within the gateway's limits."""

from typing import Any

import orjson

from draftgate.errors import RequestError

MAX_CONTAINERS = 1_000_000  # each costs some twenty times its text in memory
_TOO_DEEP = "The request is nested more than 250 levels deep. Flatten it."


def parse_body(raw: bytes) -> dict[str, Any]:
    """The body without the settings that are the gateway's own."""
    if len(raw) > 2 * MAX_CONTAINERS and raw.count(b"[") + raw.count(b"{") > MAX_CONTAINERS:
        message = f"The request holds more than {MAX_CONTAINERS:,} brackets and braces. Send less."
        raise RequestError(413, "request_too_large", message)
    try:
        body = orjson.loads(raw.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        invalid = f"The body is not valid JSON: {error}."
        message = _TOO_DEEP if "depth" in error.msg or "recursion" in error.msg else invalid
        raise RequestError(400, "invalid_json", message) from None
    if not isinstance(body, dict):
        raise RequestError(400, "invalid_json", "The body must be a JSON object.")
    if not isinstance(body.get("model"), str | None):
        raise RequestError(400, "invalid_request", "`model` must be a string.")
    for field in [key for key in body if key.startswith(("speculative", "id_slot"))]:
        if field in ("speculative", "id_slot") or field.startswith("speculative."):
            del body[field]
    return body


def dump_body(body: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError:
        raise RequestError(400, "invalid_json", _TOO_DEEP) from None


def asks_for_logprobs(body: dict[str, Any]) -> bool:
    include = body.get("include")
    included = isinstance(include, list) and "message.output_text.logprobs" in include
    return included or any(map(body.get, ("logprobs", "top_logprobs", "n_probs")))
