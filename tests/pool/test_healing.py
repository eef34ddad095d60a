"""Faults that pass must leave nothing broken, since `run` has no reload."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from draftgate.config.load import validate
from draftgate.pool.backends.workspace import Workspace
from tests.support import gateway as real_time
from tests.support.fake_llama import answer, fake_binary, fake_model
from tests.support.forks import finished
from tests.support.gateway import Gateway, user, wait_until
from tests.support.real import free_port
from tests.support.scenes import filler, is_alive, next_turn, scene, text_of
from tests.support.virtual.gateway import Threads, serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and prlimit")

SLOW_PREFILL = ("--fake-prefill-speed", 2000, "--fake-time-scale", 0.01)


def state(gateway, profile):
    return gateway.profiles()[profile]["state"]


def test_a_load_that_once_took_too_long_is_tried_again(tmp_path):
    slow = ["--fake-load-seconds", 600, "--fake-faulty-launches", 1]
    setup = scene(tmp_path, drafting=slow, load_timeout=3, era="old")
    with serve(tmp_path, setup.config) as gateway:
        assert "load_timeout" in gateway.profiles()["draft"]["error"]
        wait_until(lambda: state(gateway, "draft") == "ready", 60)
        assert gateway.chat("Hi", pin="draft").json()["timings"]["draft_n"]
        assert gateway.profiles()["draft"]["error"] is None


def test_a_deleted_state_folder_is_made_again(tmp_path):
    setup = scene(tmp_path, *SLOW_PREFILL, era="ik", draft={"env": {"APART": "1"}})
    with serve(tmp_path, setup.config) as gateway:
        shutil.rmtree(gateway.state_dir.rename(tmp_path / "gone"))  # or the log may refill it
        os.kill(gateway.profiles()["off"]["pid"], signal.SIGKILL)
        assert text_of(gateway.chat("Hi", pin="off")) == answer()
        talk = user(filler(2000))
        moved = gateway.chat(next_turn(talk, gateway.chat(talk, pin="draft")), pin="off")
        assert moved.json()["timings"]["prompt_n"] < 50
        wait_until((gateway.state_dir / "speeds.json").exists)
        _, _, errors = finished(tmp_path, "serve", "--listen", free_port())
        assert "is in use by" in errors


def test_a_gateway_out_of_descriptors_kills_no_backend(tmp_path):
    setup = scene(tmp_path, stall_timeout=2)
    with real_time.serve(tmp_path, setup.config) as gateway, ExitStack() as crowd:
        assert text_of(gateway.chat("Hi")) == answer()  # and its connection stays open
        process = psutil.Process(gateway.process.pid)
        limits = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        refused = gateway.chat("Hi")
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "gateway_overloaded")
        with suppress(OSError):
            crowd.enter_context(socket.create_connection(("127.0.0.1", gateway.http.base_url.port)))
        time.sleep(6)  # three times as long as a silent backend is given
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert text_of(gateway.chat("Hi")) == answer()
        assert len(setup.alive()) == len(setup.launches()) == 2


@pytest.mark.parametrize("fault", ["crash-save", "crash-restore", "hang-save", "hang-restore"])
def test_a_backend_lost_over_a_slot_ends_hand_off_and_blames_no_request(tmp_path, fault):
    setup = scene(tmp_path, *SLOW_PREFILL, "--fake-slot-fault", fault, probe=False, stall_timeout=2)
    with serve(tmp_path, setup.config) as gateway:
        talk = user(filler(2000))
        for pin in ("draft", "off") * 3:
            reply = gateway.chat(talk, pin=pin)
            assert text_of(reply) == answer()
            talk = next_turn(talk, reply, filler(100))
        assert gateway.model()["handoff"] == "unavailable"
        assert gateway.metric("backend_restarts_total") == 1


def test_a_backend_that_the_hand_off_probe_kills_is_loaded_again(tmp_path):
    with serve(tmp_path, scene(tmp_path, "--fake-slot-fault", "crash-restore").config) as gateway:
        assert text_of(gateway.chat("Hi", pin="draft")) == answer()
        assert gateway.model()["handoff"] == "unavailable"


def test_a_small_model_that_fits_does_not_wait_for_another_models_swap(tmp_path):
    setup = scene(tmp_path, alone=True, probe=False)
    small = {"args": ["-m", fake_model(tmp_path, "small")], "ttl": 1}
    setup.config["models"]["small"] = small | {"profiles": {"off": {"memory": "100MiB"}}}
    with serve(tmp_path, setup.config) as gateway, Threads(1) as threads:
        wait_until(lambda: gateway.profiles("small")["off"]["state"] == "stopped")
        body = {"model": "m@draft", "messages": user("[fake speed=2 tokens=999]"), "stream": True}
        with gateway.http.stream("POST", "/v1/chat/completions", json=body):
            swapping = threads.submit(gateway.chat, "Hi", model="m@off")
            wait_until(lambda: gateway.model("m")["waiting"])
            assert text_of(gateway.chat("Hi", model="small")) == answer()
            assert not swapping.done()
        assert text_of(swapping.result()) == answer()


async def test_a_load_that_is_cancelled_at_any_step_leaves_no_process(tmp_path):
    setup = scene(tmp_path, state_dir=tmp_path / "state")
    async with Workspace.open(validate(setup.config), "test") as workspace:
        before = psutil.Process().children()
        for steps in [*range(12), *range(12, 4000, 250)]:
            loading = asyncio.create_task(workspace.start(workspace.plans["m"]["off"]))
            for step in range(steps):
                await asyncio.sleep(0.001 if step > 2 and not loading.done() else 0)
            loading.cancel()
            with suppress(asyncio.CancelledError):
                await (await loading).stop()
            assert not [
                c for c in psutil.Process().children() if c not in before and is_alive(c.pid)
            ]


@pytest.mark.parametrize("closing", [">&-", ">&- 2>&- <&-", "| true"])
def test_the_gateway_needs_no_standard_output(tmp_path, closing):
    port = free_port()
    command = [fake_binary(tmp_path), "-m", fake_model(tmp_path), "--port", str(port)]
    script = f'set -o pipefail; "$@" {closing}'
    shell = subprocess.Popen(
        ["bash", "-c", script, "-", sys.executable, "-m", "draftgate", "run", *command]
    )
    (tmp_path / "gateway.log").touch()
    gateway = Gateway(f"http://127.0.0.1:{port}", shell, tmp_path)
    try:
        gateway.wait_for_health()
        assert text_of(gateway.chat("Hi")) == answer()
    finally:
        psutil.Process(gateway.profiles()["off"]["pid"]).parent().terminate()
    assert shell.wait(60) == 0
