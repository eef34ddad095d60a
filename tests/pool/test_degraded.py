"""A load that gets less than the first one did, on a fake GPU whose free memory a test sets."""

import errno
import json
import os
import signal
from dataclasses import replace
from unittest.mock import Mock

import pytest

from draftgate.pool.backends.allocation import Allocation
from draftgate.state.store import FILE_NAME
from tests.support.fake_llama import launches
from tests.support.fake_nvml import one_gpu
from tests.support.gateway import wait_until
from tests.support.scenes import route_of
from tests.support.searches import searching
from tests.support.virtual.gateway import serve, sleep


@pytest.fixture
def box(tmp_path):
    """The model has 8000 MiB of weights, of which the fake's `--fit` offloads what is free."""
    flags = ["--fake-device", "CUDA0", "--fake-memory", 8000, "--fake-free-file", tmp_path / "free"]
    set_free(tmp_path, 30000)
    return searching(tmp_path, *flags, probe=False)


def set_free(folder, mib):
    (folder / "free.new").write_text(str(mib))
    (folder / "free.new").replace(folder / "free")


def ready(gateway, unlike=None):
    def find():
        backends = gateway.model()["backends"].values()
        return next((b for b in backends if b["state"] == "ready" and b["pid"] != unlike), None)

    return wait_until(find, what=gateway.output)


def requests_learned(gateway):
    return sum(row["requests"] for p in gateway.profiles().values() for row in p["speeds"])


def test_under_a_neighbour_it_serves_learns_nothing_and_waits_for_the_room(tmp_path, box):
    box.model["search"] = False
    with serve(tmp_path, box.config) as gateway:
        pid = ready(gateway)["pid"]
        set_free(tmp_path, 4000)
        os.kill(pid, signal.SIGKILL)
        cause = "it has 15 layers on the GPU, where its first load had 31"
        assert (degraded := ready(gateway, unlike=pid))["degraded"] == cause
        assert cause in gateway.profiles()["off"]["warning"]
        assert route_of(gateway.chat("Hello"))[0] == "off"
        assert (gateway.metric("backend_degraded"), requests_learned(gateway)) == (1, 0)
        set_free(tmp_path, 100)  # what the degraded process leaves
        sleep(10)
        assert len(launches(box.binary)) == 2
        set_free(tmp_path, 26000)
        assert ready(gateway, unlike=degraded["pid"])["degraded"] is None
        gateway.chat("Hello")
        assert (gateway.metric("backend_degraded"), requests_learned(gateway)) == (0, 1)


def test_a_gateway_started_without_its_gpu_says_so_and_takes_it_back(tmp_path, box, monkeypatch):
    box.model["search"] = False
    one_gpu(monkeypatch, lambda: int((tmp_path / "free").read_text()))
    with serve(tmp_path, box.config) as gateway:
        gateway.chat("Hello")
    set_free(tmp_path, 0)
    with serve(tmp_path, box.config) as gateway:
        assert (degraded := ready(gateway))["degraded"] == "the device CUDA0 has gone"
        set_free(tmp_path, 30000)
        assert ready(gateway, unlike=degraded["pid"])["degraded"] is None
        wait_until(lambda: requests_learned(gateway) == 1)  # as it knew with the GPU


@pytest.mark.parametrize(
    "check", ["backends.recovery.list_devices", "models.upgrades.binary_key_of"]
)
def test_a_check_that_finds_no_descriptor_is_tried_again(tmp_path, box, monkeypatch, check):
    box.model["search"], failing = False, Mock(side_effect=OSError(errno.EMFILE, "Too many files"))
    with serve(tmp_path, box.config) as gateway:
        pid = ready(gateway)["pid"]
        set_free(tmp_path, 0)
        os.kill(pid, signal.SIGKILL)
        assert (degraded := ready(gateway, unlike=pid))["degraded"]
        with monkeypatch.context() as patch:
            patch.setattr(f"draftgate.pool.{check}", failing)
            wait_until(lambda: failing.call_count > 1)
        set_free(tmp_path, 30000)
        assert ready(gateway, unlike=degraded["pid"])["degraded"] is None


def test_a_candidate_is_not_blamed_for_memory_that_a_neighbour_took(tmp_path, box):
    with serve(tmp_path, box.config | {"idle_after": 0.5}) as gateway:
        set_free(tmp_path, 4000)
        wait_until(lambda: "search: it waits, as it has 15 layers" in gateway.output(), 10)
        search = gateway.model()["search"]
        assert (search["dropped"], search["measured"]) == ([], [])


def test_what_the_first_release_stored_of_a_load_is_read():
    old = Allocation.from_json([["-c", "8192"], 8192, 4, 33])
    assert Allocation.from_json(old.to_json()) == old
    assert "0 layers on the GPU" in old.lost_in(replace(old, gpu_layers=0), "the command has")


def test_a_shortage_outlasts_a_restart_and_is_accepted_after_a_day(tmp_path, box):
    box.model["search"] = False

    def degraded():
        with serve(tmp_path, box.config) as gateway:
            return ready(gateway)["degraded"]

    assert not degraded()
    set_free(tmp_path, 4000)
    assert degraded()
    file = tmp_path / "state" / FILE_NAME
    state = json.loads(file.read_text())
    [room] = (entry["room"] for entry in state["models"].values() if "room" in entry)
    room[-1] -= 25 * 3600
    file.write_text(json.dumps(state))
    assert not degraded()
