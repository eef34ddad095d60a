"""Models that load when they are asked for, as under llama-server's router or llama-swap."""

from tests.support.fake_llama import fake_binary, fake_model, launches
from tests.support.forks import finished
from tests.support.hub_cache import put_in_cache
from tests.support.virtual.gateway import run, serve

QUICK = {"DRAFTGATE_PROBE": "false", "DRAFTGATE_SEARCH": "false"}


def loaded(served):
    models = served.status()["models"]
    states = {name: {p["state"] for p in m["profiles"].values()} for name, m in models.items()}
    return [name for name in models if states[name] != {"stopped"}]


def test_a_router_loads_what_is_asked_for_within_its_limit(tmp_path):
    binary, weights = fake_binary(tmp_path), fake_model(tmp_path)
    put_in_cache(tmp_path / "hub", "birds/Tit", "tit-Q8_0.gguf", weights)
    (tmp_path / "p.ini").write_text(f"[default]\nmodel = {weights}\n[gone]\nmodel = gone.gguf\n")
    command = [binary, "--models-preset", "p.ini", "--models-max", 1]
    with run(tmp_path, *command, env=QUICK | {"LLAMA_CACHE": "hub"}) as served:
        assert "gone.gguf does not exist" in served.output()
        refused = served.chat("Hi", model="birds/Jay:Q8_0")
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "model_not_found")
        assert not launches(binary)
        for name in ("default", "birds/Tit:Q8_0"):
            assert served.chat("Hi", model=name).json()["model"] == name
            assert loaded(served) == [name]
        served.http.post("/draftgate/unload", json={"model": name}).raise_for_status()
        assert loaded(served) == []


def test_the_models_of_a_group_take_turns_beside_the_others(tmp_path):
    model = {"args": f"-m {fake_model(tmp_path)}"}
    in_turn = model | {"preload": False, "group": "chat"}
    config = {"llama_server": fake_binary(tmp_path), "probe": False}
    models = {"always": model, "a": in_turn, "b": in_turn}
    with serve(tmp_path, config | {"models": models}) as served:
        assert loaded(served) == ["always"]
        for name in "ab":
            served.chat("Hi", model=name).raise_for_status()
            assert loaded(served) == ["always", name]


def test_a_router_with_a_flag_that_its_binary_lacks_does_not_start(tmp_path):
    fake_model(tmp_path)
    command = [fake_binary(tmp_path), "--models-dir", ".", "--colour", "red", "--port", "0"]
    status, _, errors = finished(tmp_path, "run", *command)
    assert status and "does not know --colour" in errors
