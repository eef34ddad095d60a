import shutil

import pytest

from tests.support.gateway import user, wait_until
from tests.support.scenes import filler, next_turn, scene
from tests.support.virtual.gateway import serve


def handoff_scene(tmp_path, *flags, **settings):
    return scene(
        tmp_path, "--fake-prefill-speed", 2000, "--fake-time-scale", 0.01, *flags, **settings
    )


def reread_share(reply):
    timings = reply.json()["timings"]
    return timings["prompt_n"] / (timings["prompt_n"] + timings["cache_n"])


def move_a_conversation(gateway, word="lorem"):
    messages = user(filler(2000, word))
    return gateway.chat(next_turn(messages, gateway.chat(messages, pin="draft")), pin="off")


def slot_files(gateway):
    return list(gateway.state_dir.glob("private-*/slots/*"))


@pytest.mark.parametrize("slots", ["", "-np 1", "-np 2"])
def test_a_cache_follows_its_conversation(tmp_path, slots):
    setup = handoff_scene(tmp_path, args=slots)
    with serve(tmp_path, setup.config) as gateway:
        assert reread_share(move_a_conversation(gateway)) < 0.01
        assert gateway.model()["handoff"] == "works"
        assert gateway.metric("switches_total", kind="handoff", cause="route") == 1
        wait_until(lambda: not slot_files(gateway))
    assert not any("id_slot" in request["body"] for request in setup.received())


@pytest.mark.parametrize("slots", ["", "-np 1"])
def test_interleaved_conversations_all_keep_their_caches(tmp_path, slots):
    with serve(tmp_path, handoff_scene(tmp_path, args=slots).config) as gateway:
        talks = {
            word: user(f"{filler(2000, word)} [fake tokens=300]")
            for word in ("alpha", "bravo", "delta")
        }
        plan = [("draft", "draft", "off"), ("off", "draft", "off"), ("off", "off", "draft")]
        for turn, pins in enumerate(plan):
            for word, pin in zip(talks, pins, strict=True):
                reply = gateway.chat(talks[word], pin=pin)
                assert turn == 0 or reread_share(reply) < 0.01, (turn, word)
                talks[word] = next_turn(talks[word], reply)
            gateway.chat(f"### Task: give this chat a title. {turn}", pin="off")


@pytest.mark.parametrize("fault", ["--fake-hybrid", "--fake-restore-fails"])
def test_a_handoff_that_does_not_work_is_remembered(tmp_path, fault):
    setup = handoff_scene(tmp_path, fault)
    with serve(tmp_path, setup.config) as gateway:
        for word in ("alpha", "bravo", "delta"):
            assert reread_share(move_a_conversation(gateway, word)) > 0.9
        assert gateway.model()["handoff"] == "unavailable"
        assert gateway.metric("switches_total", kind="reread") == 3
    saves = [r for r in setup.received(None) if r["query"].get("action") == "save"]
    assert 1 <= len(saves) <= 2  # the probe's, and one conversation's at most
    with serve(tmp_path, setup.config) as gateway:
        assert gateway.model()["handoff"] == "unavailable"


@pytest.mark.parametrize(
    "settings",
    [
        {"handoff": False},
        {"slot_files_size": 0},
        {"draft": {"args": "--spec-type ngram-simple -ctk q8_0"}},
    ],
)
def test_no_slot_is_saved_where_it_cannot_be_used(tmp_path, settings):
    setup = handoff_scene(tmp_path, **settings)
    with serve(tmp_path, setup.config) as gateway:
        # A profile with a layout of its own is still probed, as it can restore its own slots.
        probes = len(setup.received(None)) if "draft" in settings else 0
        assert reread_share(move_a_conversation(gateway)) > 0.9
    assert not [r for r in setup.received(None)[probes:] if r["path"].startswith("/slots/")]


def test_a_file_past_the_cap_is_not_kept(tmp_path):
    with serve(tmp_path, handoff_scene(tmp_path, slot_files_size=100).config) as gateway:
        assert reread_share(move_a_conversation(gateway)) > 0.9
        wait_until(lambda: not slot_files(gateway))


def test_a_folder_that_cannot_be_written_costs_only_a_reread(tmp_path):
    with serve(tmp_path, handoff_scene(tmp_path).config) as gateway:
        gateway.chat("hi", pin="off")
        folder = next(gateway.state_dir.glob("private-*/slots"))
        shutil.rmtree(folder)
        folder.touch()
        assert reread_share(move_a_conversation(gateway)) > 0.9
        assert gateway.metric("switches_total", kind="reread") == 1
