"""Caches come back on a real llama-server, and the answers that follow are the same."""

import pytest

from tests.service.test_real_moves import NO_THINKING, text
from tests.support import real
from tests.support.gateway import serve, user
from tests.support.stops import OFF_AND_HEAD, after_warming, kill, share_read, slot_files, stops

pytestmark = pytest.mark.real


def config_of(model, context, **more):
    args = ["-m", str(real.tiny_model(model)), "-t", "1", "-c", str(context), "--temp", "0"]
    served = {"args": [*args, "--jinja"], **more}
    settings = {"memory": "1MiB", "idle_after": "never"}
    return {"llama_server": str(real.llama_server()), "models": {"m": served}, **settings}


def turn(gateway, talk, **fields):
    """Goes on with `talk`, and sends eight side requests after it."""
    reply = gateway.chat(talk, max_tokens=8, **NO_THINKING, **fields).raise_for_status()
    talk += [reply.json()["choices"][0]["message"], *user(text(len(talk), 20))]
    for side in range(8):
        gateway.chat(text(f"{len(talk)} {side}", 300), max_tokens=2).raise_for_status()
    return reply


@pytest.mark.skipif(real.ERA != "current", reason="it takes minutes, and needs b10470")
def test_a_long_conversation_on_a_hybrid_outlasts_a_search_a_tune_a_kill_and_a_reload(tmp_path):
    config, talk = config_of("hybrid-mtp", 32768, profiles=OFF_AND_HEAD), user(text(1, 20_000))
    with serve(tmp_path, config) as gateway:
        assert turn(gateway, talk).json()["usage"]["prompt_tokens"] >= 20_000
        for stop in stops(gateway, config, timeout=600):
            after_warming(gateway, stop, timeout=600)
            assert share_read(turn(gateway, talk)) < 0.05, stop


@pytest.mark.parametrize("model", ["moe", "hybrid"])
def test_a_chat_and_a_raw_prompt_go_on_as_if_nothing_had_stopped(tmp_path, model):
    """The first is restored after an unload, and the second read again after a crash."""
    with serve(tmp_path, config_of(model, 4096)) as gateway:
        talk, raw = user(text(2, 1200)), {"prompt": text(3, 1200), "n_predict": 8}
        said = gateway.http.post("/completion", json=raw).json()["content"]
        turn(gateway, talk)
        if model == "moe":
            gateway.http.post("/draftgate/unload", json={}).raise_for_status()
            assert slot_files(gateway)
        else:
            after_warming(gateway, lambda: kill(gateway))
        chat = {"messages": talk, "max_tokens": 8, **NO_THINKING}
        raw["prompt"] += f"{said} {text(4, 20)}"
        asked = {"/v1/chat/completions": chat, "/completion": raw}
        warm = {path: gateway.http.post(path, json=body) for path, body in asked.items()}
        for path, body in asked.items():
            cold = gateway.http.post(path, json=body | {"cache_prompt": False})
            assert share_read(warm[path]) < 0.05 < share_read(cold), path
            for field in ("choices", "content"):
                assert warm[path].json().get(field) == cold.json().get(field)


@pytest.mark.skipif(real.ERA == "ik", reason="it takes no other files")
def test_an_editors_files_are_read_again_after_a_crash(tmp_path):
    config = config_of("moe", 4096)
    tokens = {"pre": 10, "suf": 11, "mid": 12}
    overrides = (f"tokenizer.ggml.fim_{name}_token_id=int:{n}" for name, n in tokens.items())
    config["models"]["m"]["args"] += ["--override-kv", ",".join(overrides)]
    body = {"input_extra": [{"filename": "a", "text": text(5, 1200)}], "input_suffix": "."}
    with serve(tmp_path, config) as gateway:

        def typed(prefix):
            return gateway.http.post(
                "/infill", json=body | {"input_prefix": prefix, "n_predict": 4}
            )

        assert share_read(typed("the")) > 0.9
        after_warming(gateway, lambda: kill(gateway))
        assert share_read(typed("the river")) < 0.05
