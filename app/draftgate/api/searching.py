"""`POST /draftgate/search`: a line of JSON for each step of a search, and then its outcome."""

import asyncio
from collections.abc import AsyncIterator

import orjson
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter

from draftgate.api.control_body import read_control_body
from draftgate.api.errors import shutting_down
from draftgate.api.gateway import Gateway
from draftgate.errors import RequestError
from draftgate.idle.on_demand import TuneRequest, TuneRun, tune_run_for

PATH = "/draftgate/search"
_REQUEST = TypeAdapter(TuneRequest)


async def search(gateway: Gateway, request: Request) -> Response:
    lines: list[str] = []
    tune = tune_run_for(gateway.pool, await read_control_body(request, _REQUEST), lines.append)
    return StreamingResponse(_follow(gateway, tune, lines), media_type="application/x-ndjson")


async def _follow(gateway: Gateway, tune: TuneRun, lines: list[str]) -> AsyncIterator[bytes]:
    searching = asyncio.create_task(gateway.idle.search_now(tune))
    try:
        while lines or not searching.done():
            if gateway.draining:
                raise shutting_down()
            if lines:
                yield _line(progress=lines.pop(0))
            else:
                await asyncio.wait([searching], timeout=0.2)
        searching.result()
        await gateway.pool.save()
        yield _line(outcome=tune.outcome())
    except RequestError as error:
        yield _line(error={"message": str(error)})
    finally:
        searching.cancel()


def _line(**fields: object) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)
