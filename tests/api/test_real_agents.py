"""Agents' streams on real servers, through the official clients."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from random import Random

import anthropic
import openai
import pytest

from draftgate.pool.backends.life import SETTLED_ANSWERS
from tests.support import real
from tests.support.apis import AGENT_PATHS, CHAT, MESSAGES, PATHS, request_for, said_in, usage_in
from tests.support.gateway import serve, user, wait_until
from tests.support.kills import FULL_PRECISION, killed_midway
from tests.support.tiny_models import TEMPLATE

pytestmark = pytest.mark.real

WORDS = "the river runs past every house and people walk along with their children"
DRAFTS = re.compile(r"draft acceptance.*?\( *(\d+) accepted / +(\d+) generated\)")
CONTINUED = AGENT_PATHS if real.ERA in ("new", "current") else ()
TWIN = {"first": {"args": "--seed 1"}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def text(seed, words):
    return " ".join(Random(seed).choices(WORDS.split(), k=words))


@contextmanager
def started(folder, model, profiles, flags="", era=None, **settings):
    """A gateway whose `server_log()` is what its servers have printed."""
    binary, log = folder / "llama-server", folder / "servers.log"
    program, copy = shlex.quote(str(real.llama_server(era))), shlex.quote(str(log))
    binary.write_text(f'#!/bin/bash\nexec {program} "$@" > >(tee -a {copy}) 2>&1\n')
    binary.chmod(0o755)
    args = ["-m", real.tiny_model(model), "-t", "1", "-c", "4096", "--jinja", "--temp", "0"]
    served = {"args": [*args, *flags.split()], "profiles": profiles}
    config = {"llama_server": binary, "models": {"m": served}, "explore": False, "rescue": False}
    with serve(folder, config | settings) as gateway:
        gateway.server_log = lambda: log.read_text(errors="replace")
        yield gateway


def stream_of(gateway, path, prompt, limit, profile, on_event=lambda number: None, **fields):
    """The events that the official client made of it, written out as a stream again."""
    asked = request_for(path, prompt, limit, model=f"m@{profile}", stream=True, extra_body=fields)
    if path == MESSAGES:
        client = anthropic.Anthropic(base_url=gateway.url, api_key="-", max_retries=0)
    else:
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="-", max_retries=0)
    frames = []
    with client:
        for event in (client.messages if path == MESSAGES else client.responses).create(**asked):
            frames.append(f"event: {event.type}\ndata: {event.to_json(indent=None)}\n\n")
            on_event(len(frames))
    return "".join(frames)


def self_drafting():
    drafting = ["--spec-draft-n-max", "3", "--spec-draft-p-min", "0"]
    return {"draft": {"args": ["-md", real.tiny_model("window"), *drafting]}}


def drafts_logged(gateway):
    return [(int(kept), int(drafted)) for kept, drafted in DRAFTS.findall(gateway.server_log())]


@pytest.mark.parametrize("era", real.among("new", "current"))
def test_acceptance_is_the_servers_own_count(tmp_path, era):
    profiles = {"mtp": {"args": "--spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0"}}
    with started(tmp_path, "hybrid-mtp", profiles, era=era, probe=False) as gateway:
        for number, path in enumerate(AGENT_PATHS):
            stream_of(gateway, path, text(number, 50), 60, "mtp")
            accepted, drafted = wait_until(lambda n=number: drafts_logged(gateway)[n:])[0]
            record = gateway.requests()[0]
            assert 0 < accepted < drafted == record["attempts"][0]["drafted_tokens"]
            assert record["acceptance"] == accepted / drafted


@pytest.mark.parametrize("era", real.among("old", "ik"))
def test_the_servers_log_shows_no_drafts_for_off_on_any_api(tmp_path, era):
    cases = [(path, {}) for path in PATHS] + [(MESSAGES, {"stop_sequences": ["§"]})]
    with started(tmp_path, "window", self_drafting(), era=era) as gateway:
        assert len({profile["pid"] for profile in gateway.profiles().values()}) == 1
        # The copy of the log may lag, and the probe's drafts come before this answer's line.
        gateway.chat(text(0, 5), pin="off", max_tokens=53).raise_for_status()
        wait_until(lambda: re.search(r"eval time =.*/ +53 tokens", gateway.server_log()))
        before = len(drafts_logged(gateway))
        for number, (path, fields) in enumerate(cases):
            for profile, limit in (("off", 12), ("draft", 30)):
                body = request_for(path, text(number, limit), limit, model=f"m@{profile}", **fields)
                gateway.http.post(path, json=body).raise_for_status()
            # The log is in order, so a line for `off` would have come first.
            logged = wait_until(lambda n=number: drafts_logged(gateway)[before + n :])
            assert len(logged) == 1 and logged[0][1] > 12, (path, fields)
            if not fields:
                assert gateway.requests()[0]["acceptance"] == logged[0][0] / logged[0][1]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two processes that run alike, so that only a move could change an answer."""
    folder = tmp_path_factory.mktemp("twins")
    with started(folder, "hybrid", TWIN, FULL_PRECISION, probe=False) as gateway:
        yield gateway


def killed(twins, path, prompt, **fields):
    """A stream that starts on `off`, whose process dies under it."""

    def read(kill):
        for _ in range(SETTLED_ANSWERS):  # or the deaths of several tests add up to a crash loop
            twins.chat(text(0, 20), pin="off", max_tokens=2)
        return stream_of(
            twins, path, prompt, 300, "off", lambda n: n == 12 and kill("off"), **fields
        )

    return killed_midway(twins, read)


@pytest.mark.parametrize("thinking", [True, False], ids=["in its thinking", "in its text"])
@pytest.mark.parametrize("path", CONTINUED)
def test_a_stream_whose_backend_is_killed_arrives_whole(twins, path, thinking):
    fields, prompt = {} if thinking else NO_THINKING, text(f"{path}{thinking}", 200)
    unbroken = stream_of(twins, path, prompt, 300, "first", **fields)
    broken = killed(twins, path, prompt, **fields)
    assert said_in(broken) == said_in(unbroken) and bool(said_in(broken)[0]) == thinking
    assert usage_in(broken) == usage_in(unbroken)


@pytest.mark.parametrize("path", CONTINUED[:1])
def test_text_that_the_template_puts_after_an_empty_thought_is_continued(tmp_path, path):
    template = tmp_path / "may_think.jinja"  # as Qwen3's, it leaves that to the model
    template.write_text(TEMPLATE.read_text().replace("assistant\\n<think>", "assistant"))
    flags = f"--chat-template-file {template}"
    with started(tmp_path, "hybrid", TWIN, flags, probe=False) as twins:
        thought, said = said_in(killed(twins, path, text(1, 200)))
    assert not thought and "think>" not in said and len(said.split()) > 280


@pytest.mark.parametrize("era", real.among("new", "current"))
def test_requests_that_share_a_kv_cache_all_finish(tmp_path, era):
    with started(tmp_path, "hybrid", {}, "-c 1024", era=era) as gateway:

        def ask_twice(words, limit):
            bodies = [
                request_for(MESSAGES, text(n + limit, words), limit, stream=True) for n in (0, 1)
            ]
            with ThreadPoolExecutor(2) as threads:
                replies = threads.map(lambda body: gateway.http.post(MESSAGES, json=body), bodies)
                assert [usage_in(reply.text)[1] for reply in replies] == [limit, limit]
            return [len(record["attempts"]) for record in gateway.requests()[:2]]

        assert ask_twice(600, 24) == [1, 1]
        assert ask_twice(60, 560) == [2, 2]  # far longer than was likely


def test_cut_arguments_get_400_after_one_attempt(tmp_path):
    template = Path(__file__).with_name("everything.jinja")
    call = {"id": "1", "type": "function", "function": {"name": "save", "arguments": '{"a": "ha'}}
    talk = [*user("Save it."), {"role": "assistant", "content": "", "tool_calls": [call]}]
    talk.append({"role": "tool", "tool_call_id": "1", "content": "bad arguments"})
    flags = f"--chat-template-file {template}"
    with started(tmp_path, "window", self_drafting(), flags, probe=False) as gateway:
        assert gateway.http.post(CHAT, json={"messages": talk, "max_tokens": 2}).status_code == 400
        assert len(gateway.requests()[0]["attempts"]) == 1


def test_evictions_are_named_and_the_advised_cache_ends_them(tmp_path):
    def causes(mib):
        flags = f"-np 1 --cache-ram {mib}"
        with started(tmp_path, "hybrid", {}, flags) as gateway:
            talks = [user(f"{number} {text(number, 1900)}") for number in range(5)]
            for _ in range(2):
                for talk in talks:
                    reply = gateway.chat(talk, max_tokens=4, **NO_THINKING).json()
                    talk += [reply["choices"][0]["message"], *user("Go on.")]
            totals = gateway.model()["rereads"]
            advised = re.findall(r"--cache-ram (\d+)", " ".join(gateway.model()["advice"]))
            return {
                cause: total["count"] for cause, total in totals.items() if total["count"]
            }, advised

    counts, [advised] = causes(1)
    assert counts == {"new": 5, "evicted": 5}
    assert causes(advised) == ({"new": 5}, [])
