from contextlib import asynccontextmanager
from itertools import count

import pytest

from draftgate.bench.tune.client import Client, Patience
from draftgate.engine.client.upstream import Upstream, UpstreamError, create_session
from draftgate.engine.dialects import B9222, FOREIGN
from tests.support.fake_llama import fake_server

NEVER = 1e6  # seconds


@pytest.fixture(scope="module")
def server():
    with fake_server("--fake-speed", "500", "-np", "8", "-b", "16") as running:
        yield running


@asynccontextmanager
async def client_of(server, stall_timeout=NEVER, dialect=B9222, **fields):
    async with create_session() as http:
        yield Client(Upstream(http, server.url, None), "m", dialect, NEVER, stall_timeout, **fields)


def hasty_clock():
    """A minute passes each time it is read, so patience lasts a few chunks on any machine."""
    return count(0, 60).__next__


def saying(text):
    return [{"role": "user", "content": text}]


async def test_an_answer_has_a_fixed_length_and_is_not_forced_past_its_end(server):
    async with client_of(server) as client:
        long, short = await client.chat(saying("a"), 16), await client.chat(saying("b"), 100)
    assert (long.observation.generated, short.observation.generated) == (16, 33)
    assert long.observation.tokens_per_second == pytest.approx(500, rel=0.001)
    assert not any("ignore_eos" in request["body"] for request in server.received())


async def test_a_slow_decode_is_cut_and_keeps_its_speed(server):
    async with client_of(server, clock=hasty_clock()) as client:
        prompt = saying("[fake speed=20 tokens=9000]")
        reply = await client.chat(prompt, 9000, patience=Patience(decode=480))
    assert (reply.cut, reply.observation.finished) == (True, False)
    assert reply.observation.tokens_per_second == pytest.approx(20, rel=0.001)


async def test_a_slow_prefill_is_cut_and_keeps_its_speed(server):
    async with client_of(server, clock=hasty_clock()) as client:
        prompt = saying("[fake prefill-speed=200] " + "x " * 4000)
        reply = await client.chat(prompt, 8, patience=Patience(prefill=600))
    seen = reply.observation
    assert (reply.cut, seen.generated) == (True, 0)
    assert seen.prompt_tokens / seen.prefill_seconds == pytest.approx(200, rel=0.05)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("error-on=* fault-after=0", "Compute error"),
        ("error-on=* fault-after=3", "reported: Compute error"),
        ("drop-on=* fault-after=3", "broke"),
        ("hang-on=* fault-after=3", "stopped answering"),
    ],
)
async def test_faults_are_named(server, fault, message):
    async with client_of(server, stall_timeout=0.1 if "hang" in fault else NEVER) as client:
        with pytest.raises(UpstreamError, match=message):
            await client.chat(saying(f"[fake {fault}]"), 16, patience=Patience(decode=600))


async def test_a_server_with_no_timings_is_timed_here_and_counted_by_its_usage():
    with fake_server("--fake-vllm", "--fake-speed", "100", "--fake-reasoning", "40") as server:
        async with client_of(server, dialect=FOREIGN) as client:
            client.model = (await client.upstream.get("/v1/models"))["data"][0]["id"]
            await client.warm_up()
            reply = await client.chat(saying("x " * 50), 20)
    seen = reply.observation
    assert (seen.generated, seen.prompt_tokens > 50, reply.answered) == (20, True, False)
    assert seen.decode_seconds == reply.ended - reply.began > 0
