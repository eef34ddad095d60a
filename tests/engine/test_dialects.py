"""The gateway on the fake of each dialect."""

from pathlib import Path

import httpx
import pytest

from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.dialects import DIALECTS, dialect_of_binary
from draftgate.engine.process.binary import Program, inspect_binary
from tests.support.apis import CHAT, error_of
from tests.support.fake_llama import ERAS, answer, fake_binary
from tests.support.gateway import user, wait_until
from tests.support.scenes import filler, next_turn, profiles_tried, scene, text_of
from tests.support.virtual.gateway import fake_server, serve

SLOW_PREFILL = ("--fake-prefill-speed", 2000, "--fake-time-scale", 0.01)


def test_each_dialect_has_a_fake(tmp_path):
    binaries = (Program(fake_binary(tmp_path, era=era)) for era in ERAS)
    found = [dialect_of_binary(inspect_binary(binary)).name for binary in binaries]
    assert sorted(found) == sorted(dialect.name for dialect in DIALECTS)


@pytest.mark.parametrize("era", ERAS)
def test_it_drafts_guards_its_backends_knows_depths_and_hands_off(tmp_path, era):
    setup = scene(tmp_path, *SLOW_PREFILL, era=era, draft={"env": {"NO_TOGGLE": "1"}})
    with serve(tmp_path, setup.config) as gateway:
        talk = user(filler(1370))
        first = gateway.chat(talk, pin="draft", stream=True)
        assert gateway.requests()[0]["acceptance"]
        talk = next_turn(talk, first)
        assert text_of(gateway.chat(talk, pin="off", stream=True)) == answer()
        record = gateway.requests()[0]
        assert 1400 < record["cached_tokens"] < record["context"] < 1430
        assert record["attempts"][0]["switch"] == "handoff"
        assert [row["context"] for row in gateway.profiles()["off"]["speeds"]] == [2048]
        wait_until(lambda: not list(gateway.state_dir.glob("private-*/slots/*")))
        for launch in setup.launches():
            assert httpx.get(f"{launch.url}/props", trust_env=False).status_code == 401
        pinned = ["-fa" in launch.argv for launch in setup.launches()]
        assert pinned == [False, era != "ik"]


@pytest.mark.parametrize("era", ERAS)
def test_a_continued_answer_repeats_nothing(tmp_path, era):
    faults = ("--fake-drop-on", "boom", "--fake-fault-after", 10)
    setup = scene(
        tmp_path, drafting=faults, era=era, draft={"env": {"NO_TOGGLE": "1"}}, probe=False
    )
    with serve(tmp_path, setup.config) as gateway:
        assert text_of(gateway.chat("boom", stream=True)) == answer()
        assert profiles_tried(gateway) == ["draft", "off"]


def test_iks_checkpoint_files_stay_as_long_as_their_slot_file(tmp_path):
    setup = scene(tmp_path, *SLOW_PREFILL, era="ik", alone=True, draft={"env": {"NO_TOGGLE": "1"}})
    with serve(tmp_path, setup.config) as gateway:
        talk = user(filler(2000))
        talk = next_turn(talk, gateway.chat(talk, pin="draft"))
        gateway.chat("Another conversation", pin="off")
        [folder] = gateway.state_dir.glob("private-*/slots")
        (folder / "999.slot.checkpoints").touch()
        wait_until(lambda: not (folder / "999.slot.checkpoints").exists())  # it has been swept
        assert gateway.chat(talk, pin="off").json()["timings"]["prompt_n"] < 50


@pytest.mark.parametrize("attached", [False, True])
def test_ik_is_not_taken_for_hung_while_it_reads_a_prompt(tmp_path, attached):
    with fake_server(era="ik") as server:
        setup = scene(tmp_path, era="ik", stall_timeout=1.5)
        if attached:
            setup.config["models"] = {"m": {"profiles": {"off": {"url": server.url}}}}
        with serve(tmp_path, setup.config) as gateway:
            assert text_of(gateway.chat("[fake prefill-speed=2]", pin="off")) == answer()
            assert profiles_tried(gateway) == ["off"]


@pytest.mark.parametrize(
    ("host", "guest", "fields"),
    [
        ("mtp:n_max=4,p_min=0", "", {"speculative.n_max": 0}),
        (
            "mtp:n_max=4,p_min=0",
            "mtp:p_min=.5,n_max=2",
            {"speculative.n_max": 2, "speculative.p_min": 0.5},
        ),
        ("mtp:n_max=4", "mtp:n_max=6", None),  # a hybrid model has made room for four
        ("mtp:n_max=4", "mtp:n_max=2,heads=2", None),
        ("ngram-mod:n_max=9 --spec-type mtp:n_max=4", "mtp:n_max=4", None),
        ("dflash -md d --spec-autotune", "", None),
    ],
)
def test_what_iks_toggle_stands_in_for(tmp_path, host, guest, fields):
    info = inspect_binary(Program(fake_binary(tmp_path, era="ik")))

    def launch(stages):
        args = LlamaArgs(f"-m a {'--spec-type' if stages else ''} {stages}".split())
        return Launch(Program(Path("server")), args, {}, Path(), info)

    assert launch(host).toggle_for(launch(guest)) == fields


@pytest.mark.parametrize("alone", [False, True])
def test_a_cache_that_would_change_the_answer_is_never_moved(tmp_path, alone):
    setup = scene(tmp_path, *SLOW_PREFILL, "--fake-spoils-restored", alone=alone)
    for _ in range(2):  # the second time, by what was stored
        with serve(tmp_path, setup.config) as gateway:
            assert gateway.model()["handoff"] == "unavailable"
            talk = user(filler(2000))
            moved = gateway.chat(next_turn(talk, gateway.chat(talk, pin="draft")), pin="off")
            assert text_of(moved) == answer()
            wait_until(lambda: "answers differently" in gateway.output(), what=gateway.output)
    assert sum(r["query"].get("action") == "save" for r in setup.received(None)) == 1


@pytest.mark.parametrize(("flags", "state"), [((), "works"), (("--fake-hybrid",), "unavailable")])
def test_a_hybrid_models_hand_off_is_believed_by_the_probe(tmp_path, flags, state):
    hybrid = ("--fake-log", "llama_memory_recurrent: size = 149.62 MiB")
    with serve(tmp_path, scene(tmp_path, *hybrid, *flags, alone=True).config) as gateway:
        assert gateway.model()["handoff"] == state


def test_a_large_batch_is_no_collapse(tmp_path):
    setup = scene(tmp_path, "--fake-prefill-speed", 3000, args="-b 8192", explore=False)
    with serve(tmp_path, setup.config) as gateway:
        for pin in ("off", "draft"):
            gateway.chat(filler(600, pin), pin=pin)
        assert text_of(gateway.chat(filler(12_000), stream=True)) == answer()
        assert len(profiles_tried(gateway)) == 1


def test_waking_is_no_collapse_and_wakes_one_backend(tmp_path):
    setup = scene(
        tmp_path, "--fake-load-seconds", 1.5, args="--sleep-idle-seconds 4", era="current"
    )

    def sleeping():
        keys = {each.url: {"x-api-key": each.env["LLAMA_API_KEY"]} for each in setup.launches()}
        replies = (gateway.http.get(f"{url}/props", headers=key) for url, key in keys.items())
        return sorted(reply.json()["is_sleeping"] for reply in replies)

    with serve(tmp_path, setup.config) as gateway:
        talk = user(filler(600))
        for pin in ("off", "draft"):
            reply = gateway.chat(talk, pin=pin)
        wait_until(lambda: sleeping() == [True, True])
        assert text_of(gateway.chat(next_turn(talk, reply), stream=True)) == answer()
        assert len(profiles_tried(gateway)) == 1 and gateway.model()["handoff"] == "works"
        assert sleeping() == [False, True]


def test_newer_routes_are_passed_on_and_closed_ones_say_so(tmp_path):
    setup = scene(tmp_path, era="current")
    setup.config["models"]["ears"] = {"args": setup.model["args"]}
    with serve(tmp_path, setup.config) as gateway:
        for path, body in (("/v1/responses", {"input": "Hi"}), (CHAT, {"messages": user("Hi")})):
            assert gateway.http.post(f"{path}/input_tokens", json=body).json()["input_tokens"] > 0
        form = {"data": {"model": "ears"}, "files": {"file": ("a.wav", bytes(range(256)) * 40)}}
        heard = gateway.http.post("/v1/audio/transcriptions", **form)
        sent = heard.request.headers
        assert heard.json() == {"text": f"ears heard {sent['content-length']} bytes"}
        assert (
            setup.received("/v1/audio/transcriptions")[0]["headers"]["content-type"]
            == sent["content-type"]
        )
        for path in ("/tools", "/v1/streams/lookup", "/tts"):
            assert "keeps" in error_of(gateway.http.post(path, json={}), 404)
            assert not setup.received(path)
