"""The gateway's own errors, in the shape of the API that was called."""

from typing import Any

import orjson

from draftgate.api.wire.messages import anthropic_error
from draftgate.engine.client.routes import why_closed
from draftgate.errors import RequestError

Headers = list[tuple[bytes, bytes]]
JSON = (b"content-type", b"application/json; charset=utf-8")

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


def openai_error(error: RequestError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _OPENAI_TYPES.get(error.status, usual)
    return {"message": error.message, "type": kind, "param": None, "code": error.code}


def stream_error(error: RequestError) -> dict[str, Any]:
    """For a stream that has begun. It carries its status as its code, as llama-server's do."""
    return openai_error(error) | {"code": error.status}


def error_reply(error: RequestError, path: str) -> tuple[int, Headers, bytes]:
    headers = [JSON]
    if error.retry_after:
        headers.append((b"retry-after", b"%d" % error.retry_after))
    if error.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    if error.status == 408:
        headers.append((b"connection", b"close"))
    message = error.message.encode(errors="replace").decode()
    if path.startswith("/v1/messages"):
        return error.status, headers, orjson.dumps(anthropic_error(error.status, message))
    body = {"error": openai_error(error) | {"message": message}}
    return error.status, headers, orjson.dumps(body)


def no_route(method: str, path: str) -> RequestError:
    message = f"There is no route {method} {path[:200]}."
    if path.startswith("/v1/v1/"):
        message += " This client adds /v1 itself: leave it off the base URL."
    elif why := why_closed(path):
        message += f" draftgate keeps this llama-server route closed: {why}."
    else:
        message += (
            " If your llama-server has it, draftgate keeps it closed: "
            "it passes on only the routes in its docs/api.md."
        )
    return RequestError(404, "not_found", message)


def shutting_down() -> RequestError:
    return RequestError(503, "shutting_down", "The gateway is shutting down.", retry_after=5)


def overloaded(cause: Exception) -> RequestError:
    message = f"No backend can be reached, as {cause}. Try again, or raise its limit (ulimit -n)."
    return RequestError(503, "gateway_overloaded", message, retry_after=2)
