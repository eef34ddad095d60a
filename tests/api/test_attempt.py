"""Orders of events within one turn of the loop, which no backend can be made to hit."""

import asyncio
import time
from contextlib import nullcontext
from unittest.mock import AsyncMock, MagicMock

import pytest

from draftgate.api.attempt import Attempt, Broken, Moved
from draftgate.api.call import read_call
from draftgate.api.wire.chat import Chat
from tests.support.gateway import user

TOKEN = b'data: {"choices":[{"delta":{"content":"w0"}}]}\n\n'


@pytest.mark.parametrize(("death", "ending"), [(None, Moved), (MagicMock(), Broken)])
async def test_a_token_that_comes_as_the_timer_ends_its_attempt_is_not_passed_on(death, ending):
    """With a grammar, the answer could not go on elsewhere once the client had that token."""
    is_reading, has_token = asyncio.Event(), asyncio.Event()

    async def chunks():
        is_reading.set()
        await has_token.wait()
        yield TOKEN
        await asyncio.Future()

    lease = MagicMock(death=death, held_by_client=False, restored=0)
    lease.ticket.match.context, lease.route.cached, lease.route.fields = 400, 0, {}
    lease.backend.attached = False
    lease.server.upstream.open.return_value = nullcontext(MagicMock(status=200, chunks=chunks))
    call, _ = read_call(Chat(), {"messages": user("Hi"), "stream": True, "grammar": "root"}, {})
    answer, send = call.codec.answer(streamed=True), AsyncMock()
    attempt = Attempt(MagicMock(last_write=0), lease, MagicMock(), send, may_move=True)

    running = asyncio.create_task(attempt.run(call, answer, None, None))
    await is_reading.wait()
    has_token.set()
    attempt.tick(time.monotonic())
    assert isinstance(await running, ending)
    assert (answer.begun, send.call_count) == (False, 0)
