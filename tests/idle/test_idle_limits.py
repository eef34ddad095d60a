"""What idle work gives way to, and where it never begins."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from draftgate.pool.backends.life import LONGEST_REST
from draftgate.pool.models.searcher import Searcher
from draftgate.search import OFF, Candidate
from tests.support.fake_nvml import one_gpu
from tests.support.gateway import wait_until
from tests.support.scenes import route_of
from tests.support.searches import (
    headed_binary,
    headed_model,
    replays,
    searching,
    wait_for_the_end,
)
from tests.support.virtual.gateway import fake_server, run, serve, sleep


def let_it_try():
    sleep(10)


def wait_for_a_replay(setup):
    return wait_until(lambda: replays(setup.binary))[-1]


def test_a_request_ends_a_replay_at_once_and_keeps_its_backend(tmp_path):
    setup = searching(tmp_path, probe=False, idle_after=0.5)
    with serve(tmp_path, setup.config) as gateway:
        setup.launches()[0].change(time_scale=1000)
        replay = wait_for_a_replay(setup)
        setup.launches()[0].change(time_scale=0)
        assert route_of(gateway.chat("Hello"))[0] == "off"
        assert setup.received()[1]["pid"] == replay["pid"]
        wait_until(lambda: replays(setup.binary)[0]["outcome"] == "cancelled")
        wait_until(lambda: "search: paused" in gateway.output(), what=gateway.output)
        wait_until(lambda: len(replays(setup.binary)) > 1)


def test_a_request_does_not_wait_for_a_candidates_load(tmp_path):
    setup = searching(tmp_path, head=["--fake-load-seconds", 3600])
    with serve(tmp_path, setup.config) as gateway:
        wait_until(lambda: any("draft-mtp" in launch.argv for launch in setup.launches()))
        assert route_of(gateway.chat("Hello"))[0] == "off"
        assert gateway.metric("backend_restarts_total") == 0


@pytest.mark.parametrize("rest", ["ttl", "sleep"])
def test_it_holds_off_neither_a_ttl_nor_the_servers_sleep(tmp_path, rest):
    args = "--sleep-idle-seconds 2" * (rest == "sleep")
    setup = searching(tmp_path, "--fake-time-scale", 1000, probe=False, args=args)
    setup.model.update({"ttl": 2} if rest == "ttl" else {})
    with serve(tmp_path, setup.config) as gateway:
        wait_for_a_replay(setup)
        wait_until(lambda: not setup.alive())
        let_it_try()
        assert len(setup.launches()) == 1
        [listed] = gateway.http.get("/v1/models").json()["data"]
        assert listed["status"]["value"] == ("sleeping" if rest == "sleep" else "unloaded")


def test_it_keeps_off_a_busy_gpu_and_not_off_one_whose_memory_is_held(tmp_path, monkeypatch):
    one_gpu(monkeypatch, lambda: 8192, utilisation=lambda: 90 * (tmp_path / "a game").exists())
    (tmp_path / "a game").touch()
    setup = searching(tmp_path, memory="auto")
    with serve(tmp_path, setup.config) as gateway:
        wait_until(lambda: "the GPU is busy" in gateway.output())
        assert not replays(setup.binary)
        (tmp_path / "a game").unlink()
        wait_for_a_replay(setup)


def test_it_waits_while_another_gateway_measures(tmp_path):
    setup = searching(tmp_path)
    lock = FileLock(Path(os.environ["XDG_STATE_HOME"], "draftgate", "measuring.lock"))
    lock.acquire()
    with serve(tmp_path, setup.config):
        let_it_try()
        assert not replays(setup.binary)
        lock.release()
        wait_for_a_replay(setup)


@pytest.mark.parametrize("settings", [{"idle_after": "never"}, {"explore": False}], ids=str)
def test_a_setting_turns_it_off(tmp_path, settings):
    setup = searching(tmp_path, **settings)
    with serve(tmp_path, setup.config):
        let_it_try()
    assert not replays(setup.binary)


def test_nothing_is_replayed_to_a_server_that_logs_prompts(tmp_path):
    command = [headed_binary(tmp_path, era="current"), "-m", headed_model(tmp_path)]
    env = {"DRAFTGATE_IDLE_AFTER": "0.05"}
    with run(tmp_path, *command, "--log-prompts-dir", tmp_path, env=env) as gateway:
        gateway.chat("Hello")
        let_it_try()
        assert "while prompts are logged" in gateway.model()["advice"][0]
    assert not replays(command[0])


def test_an_attached_server_is_left_alone(tmp_path):
    setup = searching(tmp_path)
    with fake_server() as theirs:
        mine = {"args": "--spec-type draft-mtp"}
        setup.model.update(search=False, profiles={"mine": mine, "theirs": {"url": theirs.url}})
        with serve(tmp_path, setup.config) as gateway:
            wait_for_the_end(gateway)
        assert not replays(theirs.binary)


def test_a_variable_keeps_run_to_the_released_profiles(tmp_path):
    command = [headed_binary(tmp_path), "-m", headed_model(tmp_path)]
    with run(tmp_path, *command, env={"DRAFTGATE_SEARCH": "false"}) as gateway:
        assert (set(gateway.profiles()), gateway.model()["search"]) == ({"off", "ngram"}, None)


def test_a_dropped_profile_that_had_run_is_tried_again_ever_more_seldom():
    typed = Candidate("head", 3)
    catalogue = SimpleNamespace(typed=typed, sources=[], others=[OFF], name_of=str)
    searcher = Searcher(catalogue, None)
    for rest in (LONGEST_REST, 2 * LONGEST_REST):
        searcher.drop(typed, "it does not fit", 0, is_broken=False)
        searcher.note_time(rest - 1)
        assert typed in searcher.planner.dropped
        searcher.note_time(rest)
        assert typed not in searcher.planner.dropped
