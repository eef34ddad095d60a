"""The gateway on real llama-server builds, through the official client."""

import shutil
from pathlib import Path

import openai
import pytest

from tests.support import real
from tests.support.gateway import serve, user, wait_until
from tests.support.kills import killed_midway
from tests.support.processes import most_alive

pytestmark = pytest.mark.real

NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 8"
COUNTING = "Repeat this exactly: " + "one, two, three, four, five, six, " * 3
NOTES = " ".join(f"On day {day} the keeper lit the lamp and wrote in the log." for day in range(22))
# No token of this answer is near a tie, which another batch size could tip.
COPYING = f"Repeat this text word for word:\n\n{NOTES[:330]}"
UNMOVED = {"probe": False, "explore": False, "rescue": False}  # but for a kill


def config(profiles, build=None, args="", weights=None, **settings):
    common = ["-m", weights or real.model("135m-q8"), "-t", "1", "-c", "2048", "--metrics"]
    model = {"args": [*common, *args.split()], "profiles": profiles}
    return {"llama_server": real.llama_server(build), "models": {"m": model}, **settings}


def drafting_with(weights, length=12):
    drafting = ["--spec-draft-n-max", str(length), "--spec-draft-p-min", "0"]
    return {"draft": {"args": ["-md", weights, *drafting]}}


class Chat:
    def __init__(self, gateway):
        self.client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)

    def __call__(self, messages, model="m", max_tokens=8, **fields):
        raw = self.client.chat.completions.with_raw_response.create(
            model=model, messages=messages, max_tokens=max_tokens, temperature=0, **fields
        )
        self.route = raw.headers["x-draftgate-profile"], raw.headers["x-draftgate-reason"]
        return raw.parse()


def followed_up(messages, reply, text="And then?"):
    said = {"role": "assistant", "content": reply.choices[0].message.content}
    return [*messages, said, *user(text)]


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def reread_share(before, reply):
    """Of its prompt, that the turn before had read or written already."""
    return (before.usage.total_tokens - cached(reply)) / reply.usage.prompt_tokens


def assert_seamless(gateway, text, seam):
    """Returns the unbroken answer to COPYING, to just past the seam.

    Far past it a near tie may fall the other way, as batches round differently.
    """
    expected = Chat(gateway)(user(COPYING), "m@off", seam + 6)
    ours, theirs = (
        gateway.http.post("/tokenize", json={"content": content}).json()["tokens"]
        for content in (text, expected.choices[0].message.content)
    )
    assert ours[: seam + 3] == theirs[: seam + 3] and len(ours) > seam + 3
    return expected


def test_same_text_as_the_backend_gives_and_the_same_counts(tmp_path):
    model = real.model("135m-q8")
    with real.direct_server(
        "-m", model, "-c", "2048", "--metrics", *real.spelled(NGRAM)
    ) as backend:
        direct = openai.OpenAI(base_url=f"{backend.url}/v1", api_key="none")
        models = {"m": {"profiles": {"ngram": {"url": backend.url}}}}
        with serve(tmp_path, {"models": models}) as gateway:
            request = {
                "messages": user(COUNTING),
                "max_tokens": 24,
                "extra_body": {"cache_prompt": False},
            }
            whole = Chat(gateway)(**request)
            chunks = list(Chat(gateway)(**request, stream=True))
            lines = gateway.http.get(f"{backend.url}/metrics").text.splitlines()
            theirs = dict(line.split() for line in lines if not line.startswith("#"))
            assert gateway.metric("generated_tokens_total") == float(
                theirs["llamacpp:tokens_predicted_total"]
            )
            assert gateway.metric("prompt_tokens_total", source="computed") == float(
                theirs["llamacpp:prompt_tokens_total"]
            )
            for ours, field in (
                ("draft_tokens", "draft_n"),
                ("draft_accepted_tokens", "draft_n_accepted"),
            ):
                assert (
                    gateway.metric(f"{ours}_total")
                    == whole.timings[field] + chunks[-1].timings[field]
                    > 0
                )
        expected = direct.chat.completions.create(model="m", temperature=0, **request)
    assert whole.choices == expected.choices and whole.usage == expected.usage
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == expected.choices[0].message.content


def test_rules_keep_a_request_from_drafting_and_its_cache_follows(tmp_path):
    profiles = {"ngram": {"args": NGRAM, "max_context": 300, "turns": "first"}}
    with serve(tmp_path, config(profiles, explore=False, probe=False)) as gateway:
        chat = Chat(gateway)
        first = chat(user(COUNTING), max_tokens=24)
        assert chat.route == ("ngram", "best") and first.timings["draft_n"] > 0
        follow_up = chat(followed_up(user(COUNTING), first, COUNTING), max_tokens=24)
        assert chat.route == ("off", "rule") and "draft_n" not in follow_up.timings
        assert cached(follow_up) >= first.usage.prompt_tokens
        deep = chat(user(f"{NOTES} {COUNTING}"), max_tokens=24)
        assert chat.route == ("off", "rule") and "draft_n" not in deep.timings
        scored = chat(user(COUNTING), logprobs=True)
        assert chat.route == ("off", "required")
        assert all(token.logprob < 0 for token in scored.choices[0].logprobs.content)
        if real.ERA != "ik":  # which cuts the prompt instead
            with pytest.raises(openai.BadRequestError, match="exceeds the available context size"):
                chat(user("word " * 3000), stream=True)


@pytest.mark.parametrize("build", real.among("old", "ik"))
def test_the_toggle_needs_one_process(tmp_path, build):
    profiles = {
        "ngram": {"args": "--spec-type ngram-simple --spec-ngram-size-n 4 --spec-ngram-size-m 8"}
    }
    with serve(tmp_path, config(profiles, build)) as gateway:
        chat = Chat(gateway)
        assert chat(user(COUNTING), "m@ngram", 24).timings["draft_n"] > 0
        assert "draft_n" not in chat(user(COUNTING), "m@off", 24).timings
        assert len({profile["pid"] for profile in gateway.profiles().values()}) == 1
    assert gateway.output().count(": starting ") == 1


def test_traffic_leaves_a_drafter_that_really_is_slower(tmp_path):
    """No probe, so the gateway starts out believing in the drafter, which the user listed first."""
    always_wrong = drafting_with(real.tiny_model("window"))
    settings = config(always_wrong, weights=real.tiny_model("moe"), probe=False, rescue=False)
    subjects = ("fox", "ship", "king", "river", "clock", "storm", "baker", "moon", "owl", "inn")
    with serve(tmp_path, settings) as gateway:
        chat, started_on = Chat(gateway), []
        for subject in subjects:
            chat(user(f"Tell a story about a {subject}."), max_tokens=48)
            started_on.append(chat.route)
    assert started_on[0] == ("draft", "best")
    assert ("draft", "best") not in started_on[-4:] and ("off", "best") in started_on[-4:]


def test_a_cache_moves_both_ways_while_other_conversations_interleave(tmp_path):
    with serve(tmp_path, config(drafting_with(real.model("135m-q8"), 2), probe=False)) as gateway:
        chat, messages = Chat(gateway), user(NOTES)
        reply = chat(messages, "m@off", 4)
        for profile in ("draft", "off"):
            chat(user(f"### Task: name this chat {profile}"), "m@off", 1)
            messages = followed_up(messages, reply)
            before, reply = reply, chat(messages, f"m@{profile}", 4)
            assert reread_share(before, reply) < 0.05
        assert gateway.model()["handoff"] == "works"
        assert gateway.metric("backend_restarts_total") == 0


@pytest.fixture(scope="module")
def with_off_timed(tmp_path_factory):
    """A state folder. With `off` unmeasured, a drafter is left only if it crawls."""
    with serve(tmp_path_factory.mktemp("timed"), config({"ngram": {"args": NGRAM}})) as gateway:
        pass
    return gateway.state_dir


def rescued_after(folder, state, stream):
    """Checks a rescued answer, and returns how many of its tokens the drafter wrote."""
    shutil.copytree(state, folder / "state")
    story = user(COPYING)
    slow = drafting_with(real.model("360m-q8"))  # larger than the model that it drafts for
    with serve(folder, config(slow, probe=False, explore=False)) as gateway:
        chat, counted = Chat(gateway), {"stream_options": {"include_usage": True}}
        chat(story, "m@draft", 1)  # or the move may come while the drafter reads the prompt
        reply = chat(story, max_tokens=60, **({"stream": True, **counted} if stream else {}))
        if stream:
            chunks = list(reply)
            text = "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
            usage = chunks[-1].usage
        else:
            text, usage = reply.choices[0].message.content, reply.usage
        attempts = gateway.requests()[0]["attempts"]
        assert [a["profile"] for a in attempts] == ["draft", "off"]
        expected = assert_seamless(gateway, text, attempts[0]["generated_tokens"])
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.usage.prompt_tokens, 60)
    return attempts[0]["generated_tokens"]


@pytest.mark.parametrize("stream", [True, False])
def test_an_answer_on_a_collapsing_drafter_is_rescued_whole(tmp_path, with_off_timed, stream):
    # The move may come before the first token: on a busy machine, and often from b10470 on.
    seams = (rescued_after(tmp_path / str(number), with_off_timed, stream) for number in range(4))
    assert any(seam > 0 or real.ERA == "current" for seam in seams)


@pytest.mark.parametrize("build", real.ERAS)
def test_an_answer_goes_on_after_its_backend_is_killed(tmp_path, build):
    profiles = {"first": {"args": "--seed 1"}}
    # b9222 goes on when the request asks for it, whatever the flag says.
    args = "--no-prefill-assistant" if build == "new" else ""
    with serve(tmp_path, config(profiles, build, args, **UNMOVED)) as gateway:
        _, text, _ = outlive_a_kill(gateway, 6, COPYING)
        seam = gateway.requests()[0]["attempts"][0]["generated_tokens"]
        assert_seamless(gateway, text, seam)


def outlive_a_kill(gateway, after, prompt="Tell a story", **fields):
    """The reasoning, the text and the usage of a stream whose backend is killed midway."""
    chat, counted = Chat(gateway), {"stream": True, "stream_options": {"include_usage": True}}

    def read(kill):
        reasoning = text = ""
        for number, chunk in enumerate(chat(user(prompt), max_tokens=40, **counted, **fields)):
            for choice in chunk.choices:
                reasoning += getattr(choice.delta, "reasoning_content", "")
                text += choice.delta.content or ""
            if number == after:
                kill(chat.route[0])
        return reasoning, text, chunk.usage

    return killed_midway(gateway, read)


def thinking_config(build):
    template = Path(__file__).with_name("thinking.jinja")
    settings = config({"first": {}}, build, "--reasoning-budget 16", **UNMOVED)
    settings["models"]["m"]["args"] += ["--jinja", "--chat-template-file", template]
    return settings


@pytest.mark.parametrize("after", [4, 22], ids=["in the reasoning", "after it"])
@pytest.mark.parametrize("build", real.among("new", "current"))
def test_newer_builds_go_on_from_reasoning(tmp_path, build, after):
    with serve(tmp_path, thinking_config(build)) as gateway:
        reasoning, text, usage = outlive_a_kill(gateway, after)
        expected = Chat(gateway)(user("Tell a story"), "m@off", 40)
    message = expected.choices[0].message
    # Where the budget ends the reasoning may differ by a token, and the story with it.
    assert reasoning.split()[:12] == message.reasoning_content.split()[:12]
    assert text and "think>" not in reasoning + text
    assert after == 4 or text.split()[:6] == message.content.split()[:6]
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.usage.prompt_tokens, 40)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("build", real.among("old", "ik"))
def test_other_builds_are_not_asked_to_go_on_with_a_thinking_template(tmp_path, build, thinking):
    fields = {"extra_body": {"chat_template_kwargs": {"enable_thinking": thinking}}}
    with (
        serve(tmp_path, thinking_config(build)) as gateway,
        pytest.raises(openai.APIError, match="incomplete"),
    ):
        outlive_a_kill(gateway, 4, **fields)


@pytest.mark.parametrize("build", real.among("old", "ik"))
def test_a_server_that_would_not_continue_is_not_asked_to(tmp_path, build):
    settings = config({"first": {}}, build, "--no-prefill-assistant", **UNMOVED)
    with serve(tmp_path, settings) as gateway, pytest.raises(openai.APIError, match="incomplete"):
        outlive_a_kill(gateway, 3)


def test_with_room_for_one_process_a_conversation_is_swapped_with_its_cache(tmp_path):
    profiles = {"ngram": {"args": NGRAM, "max_context": 390}}
    settings = config(profiles, memory="300MiB", probe=False, explore=False)
    with serve(tmp_path, settings) as gateway, most_alive(gateway.process.pid) as seen:
        chat, messages, routes = Chat(gateway), user(NOTES), []
        reply = None
        while ("off", "rule") not in routes:
            before, reply = reply, chat(messages, max_tokens=4)
            routes.append(chat.route)
            messages = followed_up(messages, reply)
        assert routes[0] == ("ngram", "best") and reread_share(before, reply) < 0.05
        assert gateway.metric("switches_total", kind="swap") == 1
    assert seen.most == 1


def test_interleaved_agents_reuse_as_much_cache_as_on_a_bare_server(tmp_path):
    def tokens_reused(url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        talks, reused = [user(f"{name}: {NOTES[:700]}") for name in ("Ann", "Bob")], 0
        for turn in range(3):
            for number, talk in enumerate([*talks, user(f"### Task: name chat {turn}")]):
                reply = client.chat.completions.create(
                    model="m", messages=talk, max_tokens=2, temperature=0
                )
                if number < len(talks):
                    talks[number] = followed_up(talk, reply)
                    reused += cached(reply) if turn else 0
        return reused

    with real.direct_server("-m", real.model("135m-q8"), "-c", "2048", "-np", "1") as bare:
        expected = tokens_reused(bare.url)
    with serve(tmp_path, config({"ngram": {"args": NGRAM}}, args="-np 1")) as gateway:
        assert tokens_reused(gateway.url) >= 0.97 * expected > 600


def test_a_client_that_leaves_frees_the_slot(tmp_path):
    with serve(tmp_path, config({}, args="-np 1")) as gateway:
        chat = Chat(gateway)
        with chat(
            user("Hi"), max_tokens=1900, stream=True, extra_body={"ignore_eos": True}
        ) as stream:
            next(iter(stream))
        wait_until(lambda: gateway.metric("requests_total", outcome="cancelled"))
        # The one slot would be taken for half a minute and more.
        assert chat(user("Hi"), max_tokens=1, timeout=15).choices
