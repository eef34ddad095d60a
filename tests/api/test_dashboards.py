"""What clients read of the server and its models, and the buttons that load and unload one."""

import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.engine.client.descriptions import public_slots
from tests.support import gateway
from tests.support.fake_llama import fake_binary, fake_model, launches, received
from tests.support.gateway import wait_until
from tests.support.gguf_files import write_model, write_projector
from tests.support.virtual import gateway as virtual

POLLED = ("/props", "/v1/models", "/health", "/slots")


def statuses(served):
    return {m["id"]: m["status"]["value"] for m in served.http.get("/models").json()["data"]}


def press(served, button, name, **headers):
    return served.http.post(f"/models/{button}", json={"model": name}, headers=headers)


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def polling(served, condition):
    def polled():
        assert [served.http.get(path).status_code for path in POLLED] == [200] * len(POLLED)
        return condition()

    wait_until(polled, what=served.output)


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    write_model(folder / "m.gguf", layers=1, layer_mib=1)
    write_projector(folder / "eyes.gguf")
    (folder / "p.ini").write_text(
        "[*]\nmodel = m.gguf\nhf-token = my-token\n[sees]\nmmproj = eyes.gguf\nc = 2048\n"
        "[plain]\n[hidden]\nslots = false\n[broken]\nc = 4321\n[fifth]\n"
    )
    binary = fake_binary(folder, when={"4321": ["--fake-fail", "error loading model"]})
    command = [binary, "--models-preset", "p.ini", "--models-max", 1]
    env = {"DRAFTGATE_PROBE": "false", "DRAFTGATE_EXPLORE": "false", "DRAFTGATE_CORS_ORIGINS": "*"}
    with gateway.run(folder, *command, env=env) as served:
        served.binary, served.first_list = binary, served.http.get("/v1/models")
        served.first_launches = launches(binary)
        yield served


def test_models_are_described_before_any_has_loaded(router):
    assert not router.first_launches and "my-token" not in router.first_list.text
    listed = {entry["id"]: entry for entry in router.first_list.json()["data"]}
    assert [entry["status"]["value"] for entry in listed.values()] == ["unloaded"] * 5
    assert [listed[name]["meta"]["n_ctx"] for name in ("sees", "plain")] == [2048, 32768]
    inputs = [listed[name]["architecture"]["input_modalities"] for name in ("sees", "plain")]
    assert inputs == [["text", "image"], ["text"]]


@pytest.mark.parametrize("path", ["/health", "/v1/models", "/v1/models/plain", "/draftgate/status"])
def test_a_monitor_may_probe_with_head(router, path):
    reply = router.http.head(path)
    assert (reply.status_code, reply.content) == (200, b"")


def test_a_look_without_autoload_loads_and_evicts_nothing(router):
    for name in ("sees", "plain"):
        router.chat("Hi", model=name).raise_for_status()
    wait_until(lambda: router.profiles("plain")["ngram"]["state"] == "ready")  # it loads second
    before = len(launches(router.binary))
    for name in ("sees", "fifth"):
        refused = router.http.get(f"/props?model={name}&autoload=false")
        assert code_of(refused) == (400, "model_not_loaded")
    assert router.http.get("/props?model=sees").json()["modalities"]["vision"]
    assert router.http.get("/slots?model=sees").json()[0]["is_processing"] is False
    assert router.http.get("/slots?model=hidden").status_code == 501
    assert (len(launches(router.binary)), statuses(router)["plain"]) == (before, "loaded")


def test_the_buttons_load_and_unload_and_the_events_tell(router):
    with httpx.stream("GET", f"{router.url}/models/sse", trust_env=False, timeout=30) as reply:
        events = (json.loads(line[5:]) for line in reply.iter_lines() if line)
        told = (event["data"]["status"] for event in events if event["model"] == "fifth")
        assert press(router, "load", "fifth").json() == {"success": True}
        assert "loaded" in told
        assert code_of(press(router, "load", "fifth")) == (400, "model_is_loaded")
        assert press(router, "unload", "fifth", origin="https://example.com").status_code == 403
        assert press(router, "unload", "fifth").json() == {"success": True}
        assert "unloaded" in told
    assert set(statuses(router).values()) == {"unloaded"}  # what it evicted does not come back


def test_a_load_that_fails_shows_in_the_list(router):
    press(router, "load", "broken").raise_for_status()
    wait_until(lambda: router.http.get("/v1/models/broken").json()["status"].get("failed"))


def test_without_autoload_only_the_button_loads(tmp_path):
    model = {"args": f"-m {fake_model(tmp_path)}", "preload": False}
    config = {"llama_server": fake_binary(tmp_path), "autoload": False, "models": {"m": model}}
    with virtual.serve(tmp_path, config | {"probe": False}) as served:
        assert code_of(served.chat("Hi")) == (400, "model_not_loaded")
        assert served.http.get("/").is_redirect and statuses(served) == {"m": "unloaded"}
        press(served, "load", "m").raise_for_status()
        assert served.chat("Hi").status_code == 200


def test_polling_holds_off_neither_idle_work_nor_the_ttl(tmp_path):
    binary = fake_binary(tmp_path)
    model = {"args": f"-m {fake_model(tmp_path)} -c 4096", "search": True}
    config = {"llama_server": binary, "probe": False, "idle_after": 0.5, "models": {"m": model}}
    with virtual.serve(tmp_path, config) as served:
        polling(served, lambda: received(binary, "/v1/chat/completions"))
        served.reload(config | {"explore": False, "models": {"m": model | {"ttl": 1}}})
        polling(served, lambda: statuses(served) == {"m": "unloaded"})
        before = len(launches(binary))
        polling(served, lambda: True)
        assert served.http.get("/props").json()["is_sleeping"]
        assert (statuses(served), len(launches(binary))) == ({"m": "unloaded"}, before)


_KEYS = st.sampled_from(["prompt", "generated", "params", "stop", "grammar", "next_token", "new"])
_SLOTS = st.recursive(
    st.just("my-prompt") | st.integers(),
    lambda inner: st.lists(st.dictionaries(_KEYS, inner)) | st.dictionaries(_KEYS, inner),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(_SLOTS)
def test_no_text_of_a_slot_is_shown(value):
    slot = {"id": 3, "is_processing": True, "params": {"stop": ["my-prompt"]}, "new": value}
    [shown] = public_slots([slot], in_use=False)
    assert "my-prompt" not in json.dumps(shown)
    assert (shown["id"], shown["is_processing"]) == (3, False)
