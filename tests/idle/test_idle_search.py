"""What a gateway finds out in idle time, and what it does with it."""

import pytest

from tests.support.apis import AGENT_PATHS, CHAT, PATHS, request_for
from tests.support.fake_llama import fake_binary, fake_model, launches, received
from tests.support.gateway import user
from tests.support.scenes import filler, is_alive, next_turn, route_of
from tests.support.searches import (
    SPEEDS,
    headed_binary,
    headed_model,
    replayed,
    replays,
    searching,
    wait_for_the_end,
)
from tests.support.virtual.gateway import run, serve

RUN = {"DRAFTGATE_IDLE_AFTER": "0.05", "DRAFTGATE_MEMORY": "1MiB"}
READING_AGAIN = 2  # the limit on an answer that is only there to fill the cache
NO_MEMORY = "cudaMalloc failed: out of memory"


def measured(search):
    return {each["profile"]: each["ratio"] for each in search["measured"]}


def test_run_ends_on_the_head_unasked_and_a_restart_goes_on_from_there(tmp_path):
    binary = headed_binary(tmp_path)
    command = [binary, "-m", headed_model(tmp_path), "-c", 4096, "--temp", 0.6]
    with run(tmp_path, *command, env=RUN) as gateway:
        search = wait_for_the_end(gateway)
        assert (search["command"], search["winner"]) == ("off", "mtp-n3")
        assert 1.5 < measured(search)["mtp-n3"] < 1.75
        assert {"ngram", "mtp-n4", "mtp-n3-p30", "mtp-n3-ngram"} <= measured(search).keys()
        winner = gateway.profiles()["mtp-n3"]
        assert (winner["state"], winner["derived_from"]) == ("ready", "off")
        assert winner["args"] == "--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0"
        assert [launch.pid for launch in launches(binary) if is_alive(launch.pid)] == [
            winner["pid"]
        ]
        assert (gateway.metric("requests_total"), gateway.requests()) == (0, [])
        assert route_of(gateway.chat("Hello")) == ("mtp-n3", "best")
        loser = max(measured(search).keys() - {"mtp-n3"}, key=measured(search).get)
        assert route_of(gateway.chat("Hello", pin=loser)) == (loser, "pinned")
    assert all({"4096", "0.6"} <= set(launch.argv) for launch in launches(binary))

    before = len(launches(binary))
    with run(tmp_path, *command, env=RUN | {"DRAFTGATE_IDLE_AFTER": "1h"}) as gateway:
        assert route_of(gateway.chat("Hello")) == ("mtp-n3", "best")
        assert measured(gateway.model()["search"]) == measured(search)
    assert len(launches(binary)) == before + 1

    command[0] = headed_binary(tmp_path, era="current")
    with run(tmp_path, *command, env=RUN | {"DRAFTGATE_IDLE_AFTER": "1h"}) as gateway:
        assert gateway.model()["search"]["measured"] == []


def test_the_users_requests_are_replayed_and_the_winner_reads_the_open_conversation(tmp_path):
    setup = searching(tmp_path, "--fake-hybrid", idle_after=0.7)
    with serve(tmp_path, setup.config) as gateway:
        for path in PATHS * 2:
            text = f"secret {path} {len(gateway.requests())} {filler(300)}"
            gateway.http.post(path, json=request_for(path, text, 50)).raise_for_status()
        talk = user(f"secret {filler(2000, 'open')}")
        talk = next_turn(talk, gateway.chat(talk))
        assert wait_for_the_end(gateway)["winner"] == "mtp-n3"
        reply = gateway.chat(talk)
        assert route_of(reply)[0] == "mtp-n3"
        assert reply.json()["timings"]["cache_n"] > 2000
        assert gateway.metric("requests_total") == 10
    assert len(replayed(setup.binary, "secret")) == len(replays(setup.binary))
    assert any(replayed(setup.binary, path) for path in AGENT_PATHS)
    stored = [path.read_bytes() for path in gateway.state_dir.rglob("*") if path.is_file()]
    assert not any(b"secret" in data for data in [gateway.output().encode(), *stored])


def test_reading_again_spares_the_latest_conversation_and_never_ends_on_its_prompt(tmp_path):
    flags = "--fake-hybrid", "--fake-token-bytes", 512
    setup = searching(tmp_path, *flags, args="-np 1 --cache-ram 2", era="current", idle_after=0.7)
    with serve(tmp_path, setup.config) as gateway:
        for name in ("old", "older", "latest"):
            talk = user(filler(3000, name))
            talk = next_turn(talk, gateway.chat(talk))
        gateway.chat("Only read this.", max_tokens=1)
        wait_for_the_end(gateway)
        assert gateway.chat(talk).json()["timings"]["cache_n"] > 2900
    assert not replayed(setup.binary, "Only read this.")
    assert setup.received()[-2]["body"]["max_tokens"] == READING_AGAIN


def test_a_process_with_ngrams_is_scored_on_no_request_that_it_has_seen(tmp_path):
    binary = fake_binary(tmp_path, *SPEEDS.split(), "--fake-draft-speed", 90)
    command = [binary, "-m", fake_model(tmp_path), "--spec-type", "ngram-simple"]
    with run(tmp_path, *command, env={"DRAFTGATE_IDLE_AFTER": "0.7"}) as gateway:
        for number in range(6):
            gateway.chat(f"Request {number}.", pin="ngram")
        assert wait_for_the_end(gateway)["winner"] == "ngram"
    with_ngrams = {launch.pid for launch in launches(binary) if "ngram-simple" in launch.argv}
    scored = [
        (request["pid"], str(request["body"]["messages"]))
        for request in received(binary, CHAT)
        if request["pid"] in with_ngrams and request["body"].get("max_tokens") != READING_AGAIN
    ]
    assert len(scored) == len(set(scored)) > 6


def test_with_the_toggle_shorter_drafts_and_p_min_need_no_process(tmp_path):
    setup = searching(tmp_path, "--fake-draft-cost", 0.3, era="ik")
    setup.model["profiles"] = {"mine": {"args": "--spec-type mtp:n_max=8"}}
    with serve(tmp_path, setup.config) as gateway:
        search = wait_for_the_end(gateway)
        assert (search["winner"], "mtp-n2-p30" in measured(search)) == ("mtp-n2", True)
        assert gateway.profiles()["mtp-n2"]["backend"] == "mine"
        assert route_of(gateway.chat("Hello"))[0] == "mtp-n2"
        assert setup.received()[-1]["body"]["speculative.n_max"] == 2
    unchained = [each.argv for each in setup.launches() if "ngram-simple" not in str(each.argv)]
    assert {word for argv in unchained for word in argv if "mtp:" in word} == {"mtp:n_max=8"}


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (["--fake-fail", NO_MEMORY], "in place of 32768 makes room"),
        (["--fake-gpu-layers", 28], "28 layers on the GPU, where the command has 31"),
        (["--fake-never-drafts"], "does not draft"),
        (["--fake-crash-on", "user"], "keeps failing"),
    ],
    ids=["no memory", "fewer layers", "no drafts", "crashes"],
)
def test_a_candidate_that_cannot_serve_is_dropped_with_the_reason(tmp_path, head, reason):
    setup = searching(tmp_path, "--fake-device", "CUDA0", head=head, args="-c 32768")
    with serve(tmp_path, setup.config) as gateway:
        search = wait_for_the_end(gateway)
        assert reason in {each["profile"]: each["reason"] for each in search["dropped"]}["mtp-n3"]
        assert "mtp-n3" not in gateway.profiles()
        assert route_of(gateway.chat("Hello"))[0] == "off"
        assert gateway.metric("backend_failed") == 0


def test_a_derived_profile_inherits_the_rules_of_its_parent(tmp_path):
    setup = searching(tmp_path)
    long_drafts = "--spec-type draft-mtp --spec-draft-n-max 16"
    setup.model["profiles"] = {"mine": {"args": long_drafts, "max_context": 3000}}
    with serve(tmp_path, setup.config) as gateway:
        winner = wait_for_the_end(gateway)["winner"]
        assert gateway.profiles()[winner]["derived_from"] == "mine"
        assert route_of(gateway.chat(filler(100)))[0] == winner
        assert route_of(gateway.chat(filler(3500, "deep")))[0] == "off"


def test_without_search_only_the_written_profiles_are_compared(tmp_path):
    setup = searching(tmp_path, head=["--fake-draft-cost", 0.4])
    setup.model["search"] = False
    setup.model["profiles"] = {"mine": {"args": "--spec-type draft-mtp --spec-draft-n-max 16"}}
    with serve(tmp_path, setup.config) as gateway:
        search = wait_for_the_end(gateway)
        assert (search["winner"], measured(search).keys()) == ("off", {"mine", "off"})
        assert list(gateway.profiles()) == ["mine", "off"]
