import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fake_llama import answer
from tests.support.gateway import serve, user, wait_until
from tests.support.scenes import events_of, filler, is_alive, next_turn, route_of, scene, text_of
from tests.support.virtual import gateway as virtual

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def pids(gateway):
    return {name: profile["pid"] for name, profile in gateway.profiles().items()}


def all_ready(gateway):
    return all(profile["state"] == "ready" for profile in gateway.profiles().values())


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_lets_running_requests_end(tmp_path, stop):
    setup = scene(tmp_path)
    with serve(tmp_path, setup.config) as gateway, ThreadPoolExecutor(1) as threads:
        running = threads.submit(gateway.chat, "[fake until=go]", pin="off", stream=True)
        wait_until(lambda: gateway.metric("requests_in_flight"))
        gateway.process.send_signal(stop)
        gateway.wait_for_health(503)
        assert gateway.chat("Hi").status_code == 503
        (tmp_path / "go").touch()
        assert text_of(running.result()) == answer()
        assert gateway.process.wait(30) == 0
    assert not setup.alive() and not list(gateway.state_dir.glob("private-*"))
    assert "error" not in gateway.output()


def test_the_drain_has_a_limit(tmp_path):
    setup = scene(tmp_path, drain_timeout=0.5)
    with serve(tmp_path, setup.config) as gateway, ThreadPoolExecutor(2) as threads:
        endless = "[fake speed=10 tokens=9999]"
        streamed = threads.submit(gateway.chat, endless, pin="off", stream=True)
        whole = threads.submit(gateway.chat, endless, pin="off")
        wait_until(lambda: gateway.metric("requests_in_flight") == 2)
        gateway.process.terminate()
        assert "shutting down" in events_of(streamed.result())[-1]["error"]["message"]
        assert whole.result().status_code == 503
        assert gateway.process.wait(30) == 0


def test_a_stop_during_a_load_ends_the_child(tmp_path):
    setup = scene(tmp_path, "--fake-load-seconds", 600)
    with serve(tmp_path, setup.config, health=503) as gateway:
        wait_until(setup.alive)
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
    assert not setup.alive()


def test_a_reload_restarts_only_what_changed(tmp_path):
    setup = scene(tmp_path)
    with serve(tmp_path, setup.config) as gateway, ThreadPoolExecutor(1) as threads:
        for profile in ("off", "draft"):
            gateway.chat("Hi", pin=profile)
        before = pids(gateway)
        running = threads.submit(gateway.chat, "[fake until=go]", pin="draft", stream=True)
        wait_until(lambda: gateway.metric("requests_in_flight"))
        setup.model["profiles"]["draft"]["args"] += ["--spec-draft-n-max", "7"]
        setup.model["profiles"]["ngram"] = {"args": "--spec-type ngram-simple"}
        gateway.reload(setup.config)
        (tmp_path / "go").touch()
        assert text_of(running.result()) == answer()
        wait_until(lambda: all_ready(gateway) and not is_alive(before["draft"]))
        assert pids(gateway)["off"] == before["off"] and len(setup.alive()) == 3
        assert gateway.profiles()["off"]["speeds"] and not gateway.profiles()["draft"]["speeds"]


def test_new_rules_and_keys_apply_without_a_restart(tmp_path):
    setup = scene(tmp_path)
    with virtual.serve(tmp_path, setup.config) as gateway:
        setup.model["profiles"]["draft"]["turns"] = "follow-up"
        gateway.reload(setup.config)
        assert route_of(gateway.chat("Hi")) == ("off", "rule")
        gateway.reload(setup.config | {"api_keys": ["new-key"]})
        assert gateway.chat("Hi").status_code == 401
        assert len(setup.launches()) == 2


def test_no_cache_is_carried_into_new_weights(tmp_path):
    setup = scene(tmp_path, "--fake-prefill-speed", 2000, "--fake-time-scale", 0.01)
    with virtual.serve(tmp_path, setup.config) as gateway:
        talk = user(filler(2000))
        talk = next_turn(talk, gateway.chat(talk, pin="off"))
        os.utime(tmp_path / "model.gguf", (1, 1))
        gateway.reload()
        assert gateway.chat(talk, pin="off").json()["timings"]["cache_n"] < 50


def test_a_slow_spare_load_gives_way_and_a_reload_calls_it_off(tmp_path):
    setup = scene(tmp_path)
    with virtual.serve(tmp_path, setup.config) as gateway:
        slow = {"args": [*setup.model["args"], "--fake-load-seconds", "600"]}
        gateway.reload(setup.config | {"models": {"m": setup.model, "slow": slow}})
        wait_until(lambda: len(setup.alive()) == 3)
        os.kill(pids(gateway)["off"], signal.SIGKILL)
        assert text_of(gateway.chat("Hi", model="m@off")) == answer()
        wait_until(lambda: gateway.profiles("slow")["off"]["state"] == "starting")
        gateway.reload(setup.config)
        wait_until(lambda: len(setup.alive()) == 2)


def test_a_removed_model_stops(tmp_path):
    setup = scene(tmp_path)
    with virtual.serve(tmp_path, setup.config) as gateway:
        setup.config["models"] = {"other": {"args": setup.model["args"]}}
        gateway.reload(setup.config)
        assert text_of(gateway.chat("Hi")) == answer()
        assert list(gateway.status()["models"]) == ["other"]
        wait_until(lambda: len(setup.alive()) == 1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"modles": {}}, "modles"),
        ({"llama_server": "./missing"}, "missing"),
        ({"models": {"m": {"args": "-m model.gguf --ctx-sise 4096"}}}, "--ctx-sise"),
        ({"listen": "127.0.0.1:1"}, "listen"),
        ({"memory": {"gpu7": "1GiB"}}, "gpu7"),
    ],
)
def test_a_bad_config_leaves_the_old_one_running(tmp_path, change, named):
    setup = scene(tmp_path)
    with virtual.serve(tmp_path, setup.config) as gateway:
        before = pids(gateway)
        gateway.reload(setup.config | change)
        assert named in gateway.output().partition("not reloaded")[2]
        assert text_of(gateway.chat("Hi")) == answer() and pids(gateway) == before
