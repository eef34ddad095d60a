"""The small JSON body of a route that controls the gateway."""

from typing import TypeVar

from fastapi import Request
from pydantic import TypeAdapter, ValidationError

from draftgate.errors import RequestError

T = TypeVar("T")

LARGEST_BODY = 4096  # bytes


async def read_control_body(request: Request, shape: TypeAdapter[T]) -> T:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > LARGEST_BODY:
            raise RequestError(413, "request_too_large", f"The limit is {LARGEST_BODY} bytes.")
    try:
        return shape.validate_json(body or b"{}")
    except ValidationError as error:
        fault = error.errors()[0]
        message = f"{fault['loc'][0] if fault['loc'] else 'The body'}: {fault['msg']}."
        raise RequestError(400, "invalid_request", message) from None
