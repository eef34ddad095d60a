"""The prompt cache is believed in by its bytes, and each large read is given its cause."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.engine.client.prompt_cache import PromptCache
from draftgate.pool.cache.caches import Cached, Caches
from tests.support.apis import MESSAGES
from tests.support.fake_llama import answer
from tests.support.gateway import user
from tests.support.scenes import filler, profiles_tried, scene
from tests.support.virtual.gateway import serve


def filled(cache, sizes):
    caches = Caches(cache)
    for thread, tokens in enumerate(sizes, 1):
        caches.record(Cached(thread, thread, 0, tokens, tokens, 0.0), thread, caches.begin_task())
    return caches


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        ({"limit": 250}, [3, 4, 5]),
        ({"limit": 250, "makes_room_first": True}, [4, 5]),
        ({"limit": 250, "in_slots": 2}, [2, 3, 4, 5]),
        ({"limit": 50}, [4, 5]),
        ({"limit": 50, "makes_room_first": True}, [5]),
        ({"limit": 0, "in_slots": 2}, [4, 5]),
        ({"limit": 250, "measured": {90: 190}}, [4, 5]),
    ],
)
def test_the_oldest_give_way(settings, held):
    assert list(filled(PromptCache(bytes_per_token=1, **settings), [100] * 5).entries) == held


@given(st.lists(st.integers(1, 500), min_size=1, max_size=20), st.integers(0, 2000))
def test_the_size_that_is_said_to_keep_a_conversation_keeps_it(sizes, limit):
    small = filled(PromptCache(limit, 1, True, 1), sizes)
    assert len(small.entries) + len(small.evicted) == len(sizes)
    for thread, entry in small.evicted.items():
        assert thread in filled(PromptCache(small.bytes_to_keep(entry), 1, True, 1), sizes).entries


def talk_on(gateway, talk, text="Go on.", profile="off", **fields):
    """Returns the cause of its large read, if it had one."""
    talk += user(text)
    gateway.http.post(MESSAGES, json={"model": f"m@{profile}", "messages": talk, **fields})
    talk.append({"role": "assistant", "content": answer()})
    reread = gateway.requests()[0]["attempts"][-1]["reread"]
    return reread and reread["cause"]


def test_each_large_read_has_its_cause(tmp_path):
    with serve(tmp_path, scene(tmp_path, handoff=False).config) as gateway:
        talk = []
        assert talk_on(gateway, talk, filler(1500, "one")) == "new"
        assert talk_on(gateway, talk, filler(1500, "two")) is None
        assert talk_on(gateway, talk, filler(1500, "six")) is None
        assert talk_on(gateway, talk, profile="draft") == "swap"
        assert talk_on(gateway, talk) is None
        talk[2] = user("A tool's output was blanked here.")[0]
        assert talk_on(gateway, talk) == "prefix_changed"
        assert talk_on(gateway, talk, system="It is noon.") == "prefix_changed"
        totals = gateway.model()["rereads"]
        assert [total["count"] for total in totals.values()] == [0, 2, 1, 1]
        assert totals["swap"]["tokens"] == pytest.approx(4600, abs=100)
        assert totals["swap"]["seconds"] == pytest.approx(totals["swap"]["tokens"] / 200_000)
        for cause, total in totals.items():
            assert gateway.metric("rereads_total", cause=cause) == total["count"]
            assert gateway.metric("reread_tokens_total", cause=cause) == total["tokens"]
            assert gateway.metric("reread_seconds_total", cause=cause) == total["seconds"]
        assert not [line for line in gateway.model()["advice"] if "--cache-ram" in line]


def take_turns(gateway, tag):
    talks = [[], [], []]
    for number, talk in enumerate(talks):
        talk_on(gateway, talk, filler(2000, f"{tag}{number}"))
    return talks, [talk_on(gateway, talk) for talk in talks]


def test_the_advised_prompt_cache_ends_the_evictions(tmp_path):
    setup = scene(tmp_path, "--fake-token-bytes", 1024, args="-np 1 --cache-ram 3", era="current")
    with serve(tmp_path, setup.config) as gateway:
        assert take_turns(gateway, "a")[1] == ["evicted"] * 3
        [mib] = re.findall(r"--cache-ram (\d+)", " ".join(gateway.model()["advice"]))
        assert 6 <= int(mib) <= 9
        setup.model["args"][-1] = mib
        gateway.reload(setup.config)
        assert take_turns(gateway, "b")[1] == [None] * 3
        assert "--cache-ram" not in " ".join(gateway.model()["advice"])


def test_an_evicted_cache_is_no_collapse_where_prefill_is_silent(tmp_path):
    flags = ("--fake-token-bytes", 1024, "--fake-prefill-speed", 3000, "--fake-draft-speed", 6000)
    setup = scene(tmp_path, *flags, args="--cache-ram 3", era="ik", explore=False)
    with serve(tmp_path, setup.config) as gateway:
        talks = [[], [], []]
        for number, talk in enumerate(talks):
            talk_on(gateway, talk, filler(2000, f"c{number}"), "draft")
        assert talk_on(gateway, talks[0], model="m") == "evicted"
        record = gateway.requests()[0]
        assert len(profiles_tried(gateway)) == 1 and min(record["predicted"].values()) > 0.5
