"""No stop of a backend costs a long conversation its cache."""

import pytest

from draftgate.engine.client.prompt_cache import PromptCache
from draftgate.engine.client.timings import timings_at_the_end
from draftgate.policy.prompts.conversations import Conversations
from draftgate.policy.prompts.prompt import Message, Prompt
from draftgate.policy.types import Observation, Situation
from draftgate.pool.cache.caches import RECALL_BYTES, Cached, Caches, Recall
from draftgate.pool.cache.open_conversations import (
    MOST_BYTES,
    MOST_CONVERSATIONS,
    OPEN_FOR,
    OpenConversation,
    OpenConversations,
    has_room,
)
from draftgate.pool.cache.warmer import RECENT, Warmer
from draftgate.pool.queue.outcome import settle_the_cache
from tests.support.fake_llama import fake_binary, fake_model
from tests.support.gateway import user, wait_until
from tests.support.paper_pool import PaperPool
from tests.support.scenes import Scene, filler, next_turn
from tests.support.searches import searching
from tests.support.stops import OFF_AND_HEAD, after_warming, kill, share_read, slot_files, stops
from tests.support.virtual.gateway import serve, sleep

LONG = 20_000
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def conversation(thread, tokens, used=0.0, size=1):
    match = Conversations().recognise(Prompt(messages=[Message("user", str(thread))]))
    match.thread = thread
    return OpenConversation(
        match, Situation(0, tokens), tokens, used, "off", Recall("", bytes, size)
    )


def opened(*conversations):
    every = OpenConversations()
    for each in conversations:
        every.add(each)
    return every


def test_a_long_conversation_outranks_later_short_ones_until_it_is_old():
    every = opened(conversation(0, LONG), *(conversation(n, 300, used=n) for n in range(1, 99)))
    assert [each.thread for each in every.dearest_first(99)][:2] == [0, 98]
    assert len(every.dearest_first(99)) == MOST_CONVERSATIONS
    every.add(conversation(100, 300, used=3 * 3600))
    assert every.dearest_first(3 * 3600)[0].thread == 100
    assert every.dearest_first(3 * 3600 + OPEN_FOR) == []


def test_the_cheaper_requests_are_let_go_when_memory_is_short():
    size = MOST_BYTES * 2 // 3
    every = opened(conversation(1, LONG, size=size), conversation(2, 300, size=size))
    assert [each.can_be_read for each in every.dearest_first(0)] == [True, False]
    caches = Caches()
    for thread, tokens in enumerate((LONG, 300, 400)):
        recall = Recall("", bytes, RECALL_BYTES * 2 // 5)
        caches.record(Cached(thread, thread, 0, tokens, tokens, 0.0, recall=recall), 0, thread)
    assert [bool(entry.recall) for entry in caches.entries.values()] == [True, False, True]


@pytest.mark.parametrize(("limit", "fits"), [(LONG + 300, True), (LONG + 299, False), (0, False)])
def test_a_small_cache_has_room_only_beside_the_large_one(limit, fits):
    large, small = conversation(1, LONG), conversation(2, 300)
    caches = Caches(PromptCache(limit, makes_room_first=True, bytes_per_token=1))
    caches.record(Cached(1, 1, 0, LONG, LONG, 0.0), 1, caches.begin_task())
    assert has_room(caches, small, [large, small]) == fits


@pytest.mark.parametrize(
    ("tokens", "size", "age", "waits"),
    [
        (LONG, MOST_BYTES + 1, 0, True),
        (LONG, MOST_BYTES, 0, False),
        (LONG, MOST_BYTES + 1, RECENT + 1, False),
        (260, MOST_BYTES + 1, 0, False),
    ],
)
async def test_idle_work_waits_only_for_a_large_recent_cache_that_cannot_be_read_again(
    tokens, size, age, waits
):
    pool, ended = PaperPool(), -age
    pool.load("off")
    lease, warmer = await (await pool.ask("off", tokens)), Warmer(None, pool.scheduler, None)
    seen = Observation(tokens, 0, tokens / 1000, generated=8, decode_seconds=1, finished=True)
    pool.model.router.seed("draft", lease.ticket.situation, seen)
    settle_the_cache(lease, lease.ticket.match, seen, None, ended)
    warmer.note(lease, seen, Recall("", bytes, size), ended)
    assert warmer.seconds_at_risk(pool.model) == pytest.approx(tokens / 1000, rel=0.5)
    assert bool(warmer.why_not_drop(pool.model)) == waits
    lease.backend.lose_caches()
    assert warmer.why_not_drop(pool.model) is None


def test_timings_are_found_at_the_end_of_any_part_of_a_reply():
    quoted = rb'{"content":"\"timings\":{\"predicted_n\":9}",'
    reply = quoted + b'"timings":{"predicted_n":2,"by_depth":[{"a":1}],"prompt_n":5},"more":{}}'
    found = [timings_at_the_end(reply[:end]).generated for end in range(len(reply) + 1)]
    assert found == [0] * (len(reply) - 11) + [2] * 12
    assert timings_at_the_end(b'"timings":{nonsense}').generated == 0


class Talks:
    """Long conversations: in plain chat, with an image, and by /completion."""

    def __init__(self, gateway):
        self.gateway, self.rounds = gateway, 0
        self.plain = user(filler(LONG, "plain"))
        self.pictured = user([IMAGE, {"type": "text", "text": filler(LONG, "pictured")}])
        self.native = filler(LONG, "native")

    def go_on(self):
        """A turn of each, and eight side requests. Returns the share of each that was read."""
        gateway, self.rounds = self.gateway, self.rounds + 1
        plain, pictured = gateway.chat(self.plain), gateway.chat(self.pictured)
        body = {"prompt": self.native, "stream": self.rounds % 2 == 0}
        native = gateway.http.post("/completion", json=body)
        self.plain, self.pictured = next_turn(self.plain, plain), next_turn(self.pictured, pictured)
        self.native += " w0 w1 and so on"
        for side in range(8):
            gateway.chat(filler(300, f"side{self.rounds}-{side}")).raise_for_status()
        return [share_read(reply) for reply in (plain, pictured, native)]


def lone(tmp_path, *flags, args="", **settings):
    """One profile, and no search."""
    binary = fake_binary(tmp_path, *flags, era="current")
    model = {"args": ["-m", str(fake_model(tmp_path)), *args.split()]}
    config = {"llama_server": str(binary), "models": {"m": model}, "idle_after": "never"}
    return Scene(config | settings, binary)


def test_caches_that_no_file_can_hold_outlast_a_search_a_tune_a_kill_and_a_reload(tmp_path):
    setup = searching(tmp_path, "--fake-hybrid", era="current", idle_after="never")
    setup.model["args"][3] = "32768"
    setup.model.update(search=False, profiles=OFF_AND_HEAD)
    with serve(tmp_path, setup.config) as gateway:
        talks = Talks(gateway)
        assert talks.go_on() == pytest.approx([1, 1, 1], abs=0.01)

        for stop in stops(gateway, setup.config):
            loads = len(setup.launches())
            after_warming(gateway, stop)
            assert len(setup.launches()) > loads
            assert max(talks.go_on()) < 0.05, stop
        assert not slot_files(gateway)


def test_stored_slots_outlast_an_unload_a_reload_and_another_model_and_end_with_the_gateway(
    tmp_path,
):
    setup = lone(tmp_path, "--fake-prefill-speed", 2000, "--fake-time-scale", 0, memory="1MiB")
    setup.config["models"]["other"] = {"args": ["-m", str(fake_model(tmp_path, "other.gguf"))]}
    setup.model["aliases"] = ["default"]
    with serve(tmp_path, setup.config) as gateway:
        talks = Talks(gateway)
        talks.go_on()
        assert gateway.model()["handoff"] == "works"
        gateway.http.post("/draftgate/unload", json={}).raise_for_status()
        assert slot_files(gateway) and not setup.alive()
        assert max(talks.go_on()) < 0.05

        gateway.chat("Hello", model="other").raise_for_status()
        assert gateway.profiles()["off"]["pid"] is None
        assert max(talks.go_on()) < 0.05

        setup.model["args"] += ["--temp", "0.5"]
        after_warming(gateway, lambda: gateway.reload(setup.config))
        assert max(talks.go_on()) < 0.05
        read = [r["timings"]["prompt_n"] for r in setup.received(None) if r.get("timings")]
        assert sum(tokens > LONG / 2 for tokens in read) == 3  # at the first turns only
        gateway.http.post("/draftgate/unload", json={}).raise_for_status()
    assert not slot_files(gateway)


def test_nothing_loads_to_be_warmed_and_a_small_cache_never_evicts_a_large_one(tmp_path):
    flags = "--fake-hybrid", "--fake-token-bytes", 1024
    setup = lone(tmp_path, *flags, args="-np 1 --cache-ram 20")
    setup.model["ttl"] = 2
    with serve(tmp_path, setup.config) as gateway:
        talk = user(filler(LONG))
        talk = next_turn(talk, gateway.chat(talk))
        for side in range(8):
            gateway.chat(filler(300, f"side{side}"))
        wait_until(lambda: not setup.alive())
        sleep(0.5)
        assert len(setup.launches()) == 1
        after_warming(gateway, lambda: gateway.chat("Hello"))
        assert share_read(gateway.chat(talk)) < 0.05


def test_a_turn_that_interrupts_its_own_warming_keeps_what_was_read(tmp_path):
    setup = lone(tmp_path, "--fake-prefill-speed", LONG, "--fake-time-scale", 0)
    with serve(tmp_path, setup.config) as gateway:
        talk = user(filler(LONG) + "[fake time-scale=1]")
        talk = next_turn(talk, gateway.chat(talk), "[fake time-scale=0]")
        kill(gateway)
        wait_until(lambda: len(setup.received()) == 2)
        sleep(0.3)
        assert 0.05 < share_read(gateway.chat(talk)) < 0.95
        assert setup.received()[1]["outcome"] == "cancelled"
