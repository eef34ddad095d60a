import sys

import pytest

from tests.support import fake_llama
from tests.support import gateway as real_time
from tests.support.fake_llama import answer, fake_model
from tests.support.forks import finished
from tests.support.gateway import wait_until
from tests.support.real import free_port
from tests.support.scenes import is_alive, route_of, scene, text_of
from tests.support.virtual.gateway import fake_server, serve


def test_children_get_a_clean_environment_and_a_key_of_their_own(tmp_path):
    setup = scene(tmp_path, draft={"env": {"CUDA_VISIBLE_DEVICES": "1"}}, api_keys=["client-key"])
    inherited = {"LLAMA_ARG_CTX_SIZE": "7", "LLAMA_API_KEY": "stale", "AIP_MODE": "PREDICTION"}
    with real_time.serve(tmp_path, setup.config, env=inherited) as gateway:
        assert text_of(gateway.chat("Hi")) == answer()
        draft, off = setup.launches()
    assert draft.env["CUDA_VISIBLE_DEVICES"] == "1" != off.env.get("CUDA_VISIBLE_DEVICES")
    for launch in (draft, off):
        key = launch.env["LLAMA_API_KEY"]
        assert not {"LLAMA_ARG_CTX_SIZE", "AIP_MODE"} & set(launch.env)
        assert key not in ("stale", "client-key") and len(key) > 20
        assert key not in " ".join(launch.argv) + gateway.output()
        assert launch.url.startswith("http://127.0.0.1:")


def test_later_loads_get_the_context_that_the_first_resolved(tmp_path):
    setup = scene(tmp_path)
    with serve(tmp_path, setup.config):
        first, second = setup.launches()
    assert "-c" not in first.argv
    assert second.argv[second.argv.index("-c") + 1] == "32768"


def test_a_profile_that_fails_says_why_and_the_others_serve(tmp_path):
    line = "llama_model_load: error loading model: unknown model architecture: 'dspark'"
    setup = scene(tmp_path, drafting=["--fake-fail", line])
    with serve(tmp_path, setup.config) as gateway:
        draft = gateway.profiles()["draft"]
        assert (draft["state"], draft["pid"]) == ("failed", None)
        assert "unknown model architecture: 'dspark'" in draft["error"]
        assert route_of(gateway.chat("Hi"))[0] == "off"
        pinned = gateway.chat("Hi", pin="draft")
        assert pinned.status_code == 503 and "dspark" in pinned.text
        assert gateway.metric("backend_up", backend="draft") == 0
    assert line in (gateway.state_dir / "logs" / "m@draft.log").read_text()


def test_run_exits_with_the_cause_when_nothing_can_start(tmp_path):
    setup = scene(tmp_path, "--fake-fail", "gguf_init: invalid magic characters")
    with real_time.run(tmp_path, setup.binary, "-m", fake_model(tmp_path), health=None) as gateway:
        assert gateway.process.wait(60) == 1
    assert "no profile could start" in gateway.output() and "invalid magic" in gateway.output()


def test_a_load_that_takes_too_long_is_ended(tmp_path):
    setup = scene(tmp_path, drafting=["--fake-load-seconds", 600], load_timeout=3)
    with serve(tmp_path, setup.config) as gateway:
        assert "load_timeout" in gateway.profiles()["draft"]["error"]
        assert len(setup.alive()) == 1


def test_a_drafter_that_never_drafts_is_noticed(tmp_path):
    with serve(tmp_path, scene(tmp_path, drafting=["--fake-never-drafts"]).config) as gateway:
        draft = gateway.profiles()["draft"]
        assert draft["state"] == "ready" and "does not draft" in draft["error"]
        assert gateway.profiles()["off"]["error"] is None


def test_live_traffic_shows_it_too(tmp_path):
    setup = scene(tmp_path, "--fake-speed", 1e6, drafting=["--fake-never-drafts"], probe=False)
    with serve(tmp_path, setup.config) as gateway:
        assert gateway.profiles()["draft"]["error"] is None
        gateway.chat("[fake tokens=1200]", pin="draft")
        assert "does not draft" in gateway.profiles()["draft"]["error"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
@pytest.mark.parametrize("wrapped", [False, True])
def test_no_child_or_slot_file_outlives_a_killed_gateway(tmp_path, wrapped):
    setup = scene(tmp_path, "--fake-ignore-sigterm")
    if wrapped:
        wrapper = tmp_path / "wrapper"
        wrapper.write_text(f'#!/bin/sh\n"{setup.binary}" "$@"\nexit $?\n')
        wrapper.chmod(0o755)
        setup.config["llama_server"] = str(wrapper)
    with real_time.serve(tmp_path, setup.config) as gateway:
        [private] = gateway.state_dir.glob("private-*")
        assert private.stat().st_mode & 0o077 == 0
        (private / "slots" / "1.slot").write_text("a user's text")
        assert len(setup.alive()) == 2
        gateway.process.kill()
        wait_until(lambda: not setup.alive() and not private.exists())


def test_slot_files_left_by_a_power_cut_are_removed(tmp_path):
    stale = tmp_path / "state" / "private-old" / "slots"
    stale.mkdir(parents=True)
    (stale / "1.slot").write_text("a user's text")
    with serve(tmp_path, scene(tmp_path).config):
        assert not stale.parent.exists()


def test_a_second_gateway_names_the_holder_of_the_state_folder(tmp_path):
    with real_time.serve(tmp_path, scene(tmp_path).config) as gateway:
        status, _, errors = finished(tmp_path, "serve", "--listen", f"127.0.0.1:{free_port()}")
        assert status == 1
        assert f"draftgate serve (pid {gateway.process.pid})" in errors
        assert gateway.chat("Hi").status_code == 200


def test_a_port_in_use_is_named_before_anything_loads(tmp_path):
    setup = scene(tmp_path)
    with fake_llama.fake_server() as other:
        setup.config["listen"] = other.url.removeprefix("http://")
        with real_time.serve(tmp_path, setup.config, health=None) as gateway:
            assert gateway.process.wait(60) == 1
    assert "another program has that port" in gateway.output()
    assert not setup.launches()


def test_the_toggle_serves_off_from_the_drafting_process_and_is_remembered(tmp_path):
    setup = scene(tmp_path, era="old")
    for start in (1, 2):
        with serve(tmp_path, setup.config) as gateway:
            assert gateway.chat("Hi", pin="draft").json()["timings"]["draft_n"] > 0
            assert "draft_n" not in gateway.chat("Hi", pin="off").json()["timings"]
            assert len({profile["pid"] for profile in gateway.profiles().values()}) == 1
            assert gateway.metric("switches_total", kind="toggle") == 1
        assert len(setup.launches()) == start
    probes = [r["body"] for r in setup.launches()[1].requests if r["path"] == "/completion"]
    assert not any("speculative.n_max" in body for body in probes)


def test_off_gets_its_own_process_when_its_host_fails(tmp_path):
    setup = scene(tmp_path, era="old")
    with serve(tmp_path, setup.config):
        pass
    setup.model["profiles"]["draft"]["args"] += ["--fake-fail", "failed to load draft model"]
    with serve(tmp_path, setup.config) as gateway:
        assert gateway.profiles()["off"]["backend"] == "off"
        assert text_of(gateway.chat("Hi")) == answer()


def test_an_attached_server_is_used_and_left_running(tmp_path):
    with fake_server(env={"LLAMA_API_KEY": "theirs"}) as server:
        profiles = {"off": {"url": f"{server.url}/v1", "api_key": "theirs"}}
        with serve(tmp_path, {"models": {"m": {"profiles": profiles}}}) as gateway:
            assert text_of(gateway.chat("Hi", stream=True)) == answer()
            assert gateway.profiles()["off"]["speeds"][0]["requests"] == 1
        assert is_alive(server.pid)


def test_an_attached_server_that_refuses_the_key_says_so(tmp_path):
    with fake_server(env={"LLAMA_API_KEY": "theirs"}) as server:
        config = {"models": {"m": {"profiles": {"off": {"url": server.url, "api_key": "wrong"}}}}}
        with serve(tmp_path, config, health=503) as gateway:
            wait_until(lambda: gateway.profiles()["off"]["state"] == "failed")
            assert "api_key" in gateway.profiles()["off"]["error"]


def test_an_attached_server_may_come_up_later(tmp_path):
    port = free_port()
    config = {"models": {"m": {"profiles": {"off": {"url": f"http://127.0.0.1:{port}"}}}}}
    with serve(tmp_path, config, health=503) as gateway:
        assert gateway.chat("Hi").status_code == 503
        with fake_server(port=port):
            gateway.wait_for_health()
            assert text_of(gateway.chat("Hi")) == answer()
