"""`tune` with no option of the grid."""

import json
import re

import pytest

from tests.cli.test_tune import interrupted, tune
from tests.support import gateway as gateways
from tests.support.apis import CHAT, request_for
from tests.support.fake_llama import launches
from tests.support.gateway import serve
from tests.support.scenes import is_alive, route_of
from tests.support.searches import headed_binary, headed_model, replays, searching

WINNER = "--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0"


def test_it_ends_with_the_gain_and_the_command_and_run_starts_on_the_winner(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTGATE_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("DRAFTGATE_MEMORY", "1MiB")
    binary, model = headed_binary(tmp_path), headed_model(tmp_path)
    command = [binary, "-m", model, "-c", 4096]
    output, errors = tune(tmp_path, *command, "--host", "0.0.0.0")
    assert not re.search("--port|no key", errors)  # it listens nowhere
    assert "mtp-n3 is 1.7" in output
    assert "× as fast as your command (off), within 1." in output
    assert f"{binary} -m {model} -c 4096 --host 0.0.0.0 {WINNER}\n" in output
    assert (tmp_path / "state/tune/tune.html").exists()
    assert not any(is_alive(launch.pid) for launch in launches(binary))
    assert {"tools" in request["body"] for request in replays(binary)} == {True, False}

    before = len(launches(binary))
    with gateways.run(tmp_path, *command) as gateway:
        assert route_of(gateway.chat("Hello")) == ("mtp-n3", "best")
    assert len(launches(binary)) == before + 1


def test_it_works_through_a_running_gateway(tmp_path):
    setup = searching(tmp_path, idle_after="never", api_keys=["a-long-enough-key"])
    setup.model["search"] = False
    setup.model["profiles"] = {"mine": {"args": "--spec-type draft-mtp --spec-draft-n-max 3"}}
    with serve(tmp_path, setup.config) as gateway:
        output, errors = tune(tmp_path, "--json")
        assert gateway.url in errors
        result = json.loads(output)["models"]["m"]
        assert result["best_profile"] == gateway.model()["search"]["winner"] == "mine"
        assert "Your command (mine) stays" in result["advice"][-2]
        assert "`draftgate drafters`" in result["advice"][-1]
        assert {cell["profile"] for cell in result["cells"]} == {"mine", "off"}

        other = [setup.binary, "-m", headed_model(tmp_path), "-c", 2048]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DRAFTGATE_STATE_DIR", str(gateway.state_dir))
            assert "serves another command" in tune(tmp_path, *other, code=1)[1]
        refused = gateway.http.post("/draftgate/search", json={"budget": -1})
        assert (refused.status_code, "budget" in refused.text) == (400, True)


def test_with_no_command_and_no_config_it_searches_what_is_running(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTGATE_STATE_DIR", str(tmp_path / "state"))
    command = [headed_binary(tmp_path), "-m", headed_model(tmp_path), "-c", 4096]
    with gateways.run(tmp_path, *command) as gateway:
        slow = request_for(CHAT, "[fake speed=0.1]", stream=True)  # the search waits for it
        waiting = interrupted(tmp_path, after=gateway.url)
        with gateway.http.stream("POST", CHAT, json=slow), waiting as ended:
            pass
        assert gateway.url in ended.errors.splitlines()[0] and "to resume" in ended.errors
        assert WINNER in tune(tmp_path)[0]
        assert route_of(gateway.chat("Hello"))[0] == "mtp-n3"
        assert "no model 'x'" in tune(tmp_path, "--url", gateway.url, "--model", "x", code=2)[1]
        assert "Give no command" in tune(tmp_path, "--url", gateway.url, *command, code=2)[1]


def test_a_drafter_that_drafts_nothing_never_wins_by_noise(tmp_path):
    setup = searching(tmp_path, head=["--fake-never-drafts", "--fake-speed", 90])
    setup.model["search"] = False
    setup.model["profiles"] = {"off": {}, "idle": {"args": "--spec-type draft-mtp"}}
    (tmp_path / "draftgate.yaml").write_text(json.dumps(setup.config))
    assert json.loads(tune(tmp_path, "--json")[0])["models"]["m"]["best_profile"] == "off"
