import errno
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from unittest.mock import AsyncMock, Mock

import httpx
import pytest

from draftgate.pool.health import watchdog
from tests.support import gateway as real_time
from tests.support.fake_llama import answer
from tests.support.gateway import user, wait_until
from tests.support.scenes import (
    events_of,
    is_alive,
    profiles_tried,
    route_of,
    scene,
    text_of,
)
from tests.support.virtual.gateway import Threads, serve, sleep

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def faulty(tmp_path, *flags, **settings):
    """The drafter is listed first and is the faster, so a request starts on it."""
    return scene(tmp_path, drafting=("--fake-draft-speed", 6000, *flags), explore=False, **settings)


def ready_pid(gateway, profile="draft", other_than=None):
    def pid():
        found = gateway.profiles()[profile]
        return found["state"] == "ready" and found["pid"] != other_than and found["pid"]

    return wait_until(pid, what=gateway.output)


def test_a_dead_backend_restarts_and_a_crash_loop_stops(tmp_path):
    with serve(tmp_path, faulty(tmp_path).config) as gateway:
        pid = None
        for _ in range(5):
            pid = ready_pid(gateway, other_than=pid)
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: gateway.profiles()["draft"]["state"] == "failed")
        assert "crash loop" in gateway.profiles()["draft"]["error"]
        assert "SIGKILL" in gateway.profiles()["draft"]["error"]
        assert gateway.metric("backend_restarts_total", backend="draft") == 4
        assert route_of(gateway.chat("Hi"))[0] == "off"
        gateway.reload()
        assert ready_pid(gateway)


@pytest.mark.parametrize("fault", ["crash", "drop", "garbage"])
@pytest.mark.parametrize("after", [0, 10])
@pytest.mark.parametrize("stream", [True, False])
def test_an_answer_survives_its_backend(tmp_path, fault, after, stream):
    setup = faulty(tmp_path, f"--fake-{fault}-on", "boom", "--fake-fault-after", after)
    with serve(tmp_path, setup.config) as gateway:
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = gateway.chat("boom", max_tokens=20, **options)
        assert text_of(reply) == answer(20)
        assert profiles_tried(gateway) == ["draft", "off"]
        assert route_of(reply) == (("draft", "best") if after else ("off", "failover"))
        events = events_of(reply) if stream else [reply.json()]
        direct = gateway.chat("boom", pin="off", max_tokens=20).json()["usage"]
        for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
            assert events[-1]["usage"][count] == direct[count]
        assert len({event["id"] for event in events}) == 1
        assert reply.text.count('"role"') == 1
        assert gateway.metric("switches_total", cause="failover") == 1


UNSAFE = {
    "grammar": ("boom", {"response_format": {"type": "json_object"}}),
    "tool call that is not held": (
        "boom [fake tokens=9 tool]",
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]},
    ),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_an_answer_that_cannot_go_on_ends_with_an_error_or_starts_again_unseen(tmp_path, case):
    prompt, fields = UNSAFE[case]
    setup = faulty(tmp_path, "--fake-drop-on", "boom", "--fake-fault-after", 10)
    with serve(tmp_path, setup.config | {"tool_call_hold": 0}) as gateway:
        streamed = gateway.chat(prompt, stream=True, **fields)
        assert "incomplete" in events_of(streamed)[-1]["error"]["message"]
        assert "[DONE]" not in streamed.text and gateway.requests()[0]["outcome"] == "error"
        whole = gateway.chat(prompt, **fields).json()
        assert profiles_tried(gateway) == ["draft", "off"]
        expected = gateway.chat(prompt, pin="off", **fields).json()
        for reply in (whole, expected):
            for call in reply["choices"][0]["message"].get("tool_calls", ()):
                del call["id"]
        assert whole["choices"] == expected["choices"]


def test_a_request_that_kills_backends_never_kills_them_all(tmp_path):
    setup = scene(tmp_path, "--fake-crash-on", "poison", "--fake-load-seconds", 0.3)
    with serve(tmp_path, setup.config) as gateway, Threads(1) as threads:
        poison = threads.submit(gateway.chat, "poison")
        while not poison.done():
            assert "ready" in {profile["state"] for profile in gateway.profiles().values()}
            sleep(0.01)
        assert poison.result().status_code == gateway.chat("poison").status_code == 422
        assert gateway.metric("backend_restarts_total") == 2
        assert text_of(gateway.chat("Hi")) == answer()
    assert "poison" not in gateway.output()


def test_those_who_ran_beside_a_poison_request_are_served(tmp_path):
    setup = scene(tmp_path, "--fake-crash-on", "poison", explore=False)
    with serve(tmp_path, setup.config) as gateway, Threads(3) as threads:
        others = [
            threads.submit(gateway.chat, f"{n} [fake speed=20]", stream=True) for n in range(3)
        ]
        wait_until(lambda: gateway.metric("requests_in_flight") == 3)
        assert gateway.chat("poison").status_code == 422
        assert [text_of(future.result()) for future in others] == [answer()] * 3


def test_a_frozen_process_is_killed_and_its_answer_goes_on(tmp_path):
    setup = faulty(tmp_path, stall_timeout=2, rescue=False)
    with real_time.serve(tmp_path, setup.config) as gateway, ThreadPoolExecutor(1) as threads:
        pid = ready_pid(gateway)
        reply = threads.submit(gateway.chat, "[fake draft-speed=20]", stream=True)
        wait_until(lambda: setup.received())
        os.kill(pid, signal.SIGSTOP)
        assert text_of(reply.result()) == answer()
        assert ready_pid(gateway, other_than=pid) and not is_alive(pid)
        assert "hung" in gateway.model()["backends"]["draft"]["error"]


def test_a_frozen_slot_is_noticed_although_health_is_fine(tmp_path):
    setup = faulty(tmp_path, "--fake-hang-on", "boom", "--fake-fault-after", 5, stall_timeout=2)
    with serve(tmp_path, setup.config) as gateway:
        assert text_of(gateway.chat("boom", stream=True)) == answer()
        assert "no progress" in gateway.model()["backends"]["draft"]["error"]


def test_a_hang_is_noticed_after_the_rpc_servers_could_not_be_looked_at(tmp_path, monkeypatch):
    looks = Mock(side_effect=chain([OSError(errno.EMFILE, "Too many files")] * 2, repeat([])))
    monkeypatch.setattr(watchdog, "peers_of", lambda _: ("127.0.0.1:1",))
    monkeypatch.setattr(watchdog, "departed_peers", looks)
    monkeypatch.setattr(watchdog, "silent_peers", AsyncMock(return_value=[]))
    setup = faulty(tmp_path, "--fake-hang-on", "boom", "--fake-fault-after", 5, stall_timeout=2)
    with serve(tmp_path, setup.config) as gateway:
        wait_until(lambda: looks.call_count > 2)
        assert text_of(gateway.chat("boom", stream=True)) == answer()
        assert "no progress" in gateway.model()["backends"]["draft"]["error"]


def test_a_frozen_slot_is_noticed_after_its_client_has_given_up(tmp_path):
    flags = ("--fake-hang-on", "boom", "--fake-fault-after", 5)
    with serve(tmp_path, faulty(tmp_path, *flags, stall_timeout=4).config) as gateway:
        body = {"messages": user("boom"), "stream": True}
        with pytest.raises(httpx.ReadTimeout):
            gateway.http.post("/v1/chat/completions", json=body, timeout=3)
        wait_until(lambda: gateway.metric("backend_restarts_total", backend="draft"))


@pytest.mark.parametrize("slow", ["prefill-speed=2", "speed=7"])
def test_a_long_silence_of_honest_work_is_no_hang(tmp_path, slow):
    with serve(tmp_path, faulty(tmp_path, stall_timeout=1.5).config) as gateway:
        reply = gateway.chat(f"[fake {slow}]", pin="off")
        assert text_of(reply) == answer() and gateway.requests()[0]["seconds"] > 3
        assert gateway.metric("backend_restarts_total") == 0


def test_a_client_that_leaves_stops_the_generation(tmp_path):
    setup = faulty(tmp_path)
    with real_time.serve(tmp_path, setup.config) as gateway:
        body = {"messages": user("[fake tokens=5000 speed=50]"), "stream": True}
        with gateway.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            next(reply.iter_raw())
        wait_until(lambda: setup.received()[-1]["outcome"] == "cancelled")
        assert gateway.metric("requests_total", outcome="cancelled") == 1
        assert gateway.metric("requests_in_flight") == 0
