"""A move never changes an answer, on real servers and the models whose caches are hard to move."""

from random import Random
from types import SimpleNamespace

import pytest

from tests.support import real
from tests.support.gateway import serve, user
from tests.support.kills import FULL_PRECISION, killed_midway
from tests.support.scenes import events_of

pytestmark = pytest.mark.real

WORDS = "the river runs past every house and people walk along with their children"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CASES = [("hybrid", ""), ("hybrid", "-np 1"), ("window", ""), ("window", "-np 1")]
CASES += [] if real.ERA == "ik" else [("window", "--swa-full"), ("window", "--swa-full -np 1")]
# On ik_llama.cpp a prompt read in two parts rounds differently from one read whole, moved or not.
# So there a moved answer is one of two: a hand-off gives the first, and a re-read the second.
ROUNDS_BY_PARTS = real.ERA == "ik"


def text(seed, words):
    return " ".join(Random(seed).choices(WORDS.split(), k=words))


def started(folder, model, flags, **settings):
    """Two processes that run alike, so that only a move could change an answer."""
    weights = real.tiny_model(model, vocabulary=49_152)  # the small one has near-ties on this text
    args = ["-m", weights, "-t", "1", "-c", "4096", "--jinja", "--temp", "0"]
    served = {"args": [*args, *flags.split()], "profiles": {"first": {"args": "--seed 1"}}}
    config = {"llama_server": real.llama_server(), "models": {"m": served}, "explore": False}
    return serve(folder, config | settings)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: " ".join(case).strip())
def gateway(request, tmp_path_factory):
    with started(tmp_path_factory.mktemp("moves"), *request.param, rescue=False) as running:
        running.case = request.param
        yield running
        assert running.metric("backend_restarts_total") == 0, running.output()


def ask(gateway, messages, pin, tokens=24, **fields):
    reply = gateway.chat(messages, pin=pin, max_tokens=tokens, **fields).raise_for_status().json()
    return reply["choices"][0]["message"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_as_unmoved(gateway, messages, before, **fields):
    """`before` was asked on `first`, as messages and tokens. Returns the tokens not read again."""
    moved, cached = ask(gateway, messages, "off", **fields)
    if moved != ask(gateway, messages, "first", cache_prompt=False, **fields)[0]:
        assert ROUNDS_BY_PARTS
        ask(gateway, before[0], "first", before[1], cache_prompt=False, **fields)
        assert moved == ask(gateway, messages, "first", **fields)[0]
    return cached


@pytest.mark.parametrize("answer", [1, 8, 200])
def test_a_next_turn_after_the_template_has_dropped_the_thinking(gateway, answer):
    talk = user(text(answer, 400))
    said, _ = ask(gateway, talk, "first", answer)
    assert_as_unmoved(gateway, [*talk, said, *user(text(0, 30))], (talk, answer))


@pytest.mark.parametrize("answer", [8, 200])
def test_a_history_that_is_kept_as_it_was_generated(gateway, answer):
    def complete(prompt, pin, tokens, **fields):
        body = {"model": f"m@{pin}", "prompt": prompt, "max_tokens": tokens, **fields}
        return gateway.http.post("/v1/completions", json=body).raise_for_status().json()

    start = text(-answer, 600)
    prompt = start + complete(start, "first", answer)["choices"][0]["text"] + " " + text(0, 200)
    moved = complete(prompt, "off", 24)["choices"]
    if moved != complete(prompt, "first", 24, cache_prompt=False)["choices"]:
        assert ROUNDS_BY_PARTS
        complete(start, "first", answer, cache_prompt=False)
        assert moved == complete(prompt, "first", 24)["choices"]


@pytest.mark.parametrize("answer", [1, 8])
def test_the_same_request_again_on_the_other_backend(gateway, answer):
    talk = user(text(10 + answer, 300))
    ask(gateway, talk, "first", answer)
    ask(gateway, talk, "off", 24)
    assert gateway.requests()[0]["outcome"] == "ok" and len(gateway.requests()[0]["attempts"]) == 1


def test_a_prompt_that_steps_back_into_a_slot_that_held_another_conversation(gateway):
    ask(gateway, user(text(20, 300)), "off")
    common = [*user(text(21, 310)), {"role": "assistant", "content": text(22, 10)}]
    talk = [*common, *user(text(23, 60))]
    ask(gateway, talk, "first")
    assert_as_unmoved(gateway, [*common, *user(text(24, 60))], (talk, 24))


def test_a_conversation_that_another_has_pushed_out_of_its_slot(gateway):
    talk = user(text(30, 400))
    said, _ = ask(gateway, talk, "first", **NO_THINKING)
    ask(gateway, user(text(31, 200)), "first")
    assert_as_unmoved(gateway, [*talk, said, *user(text(32, 30))], (talk, 24), **NO_THINKING)


@pytest.mark.parametrize(("model", "flags"), CASES[1::2])
def test_the_status_says_what_the_probe_showed_and_a_move_bears_it_out(tmp_path, model, flags):
    moves = {
        "old": model == "window",
        "new": model == "window",
        "current": False,
        "ik": True,
    }[real.ERA]
    with started(tmp_path, model, flags, memory="100MiB") as gateway:
        assert gateway.model()["handoff"] == ("works" if moves else "unavailable")
        talk = user(text(40, 1500))
        said, _ = ask(gateway, talk, "first", 8)
        cached = assert_as_unmoved(gateway, [*talk, said, *user(text(41, 30))], (talk, 8))
        assert (cached > 1000) == moves


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(("model", "flags"), CASES[::2] if real.ERA in ("new", "current") else [])
def test_an_answer_goes_on_as_it_would_have(tmp_path, model, flags, thinking):
    fields = {"max_tokens": 300, "stream": True, **({} if thinking else NO_THINKING)}

    def said(stream):
        deltas = [choice["delta"] for event in events_of(stream) for choice in event["choices"]]
        return [
            "".join(d.get(key) or "" for d in deltas) for key in ("reasoning_content", "content")
        ]

    def read(kill):
        body, lines = {"model": "m@first", "messages": talk, **fields}, []
        with gateway.http.stream("POST", "/v1/chat/completions", json=body) as stream:
            for line in stream.iter_lines():
                lines.append(line)
                if len(lines) == 20:
                    kill("first")
        return SimpleNamespace(text="\n".join(lines))

    talk = user(text(50, 300))
    with started(tmp_path, model, f"{flags} {FULL_PRECISION}", rescue=False) as gateway:
        continued = said(killed_midway(gateway, read))
        unmoved = said(gateway.chat(talk, pin="off", cache_prompt=False, **fields))
        assert continued == unmoved
        assert bool(continued[0]) == thinking
