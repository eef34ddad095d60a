"""What the gateway relies on, asserted alike on the fake and on the real builds."""

import json
import re
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from draftgate.engine.client.timings import read_timings
from draftgate.engine.dialects import dialect_of_binary, dialect_of_server
from draftgate.engine.process.binary import Program, inspect_binary
from draftgate.engine.process.buffers import loaded_models
from draftgate.engine.process.child_log import ChildLog
from tests.support import real
from tests.support.fake_llama import ERAS, fake_binary, fake_model

CHAT = "/v1/chat/completions"
KEY = "secret"
COUNT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Count to fifty."},
]
STARTED = [*COUNT, {"role": "assistant", "content": "1, 2, 3, 4,"}]


@dataclass
class Build:
    era: str
    binary: Path
    model: Path
    folder: Path

    def run(self, *args):
        command = [self.binary, *args]
        return subprocess.run(command, capture_output=True, text=True, cwd=self.folder, timeout=60)

    def cause_of_failure(self, *args):
        result, log = self.run(*args), ChildLog()
        assert result.returncode == 1
        log.feed((result.stdout + result.stderr).encode())
        return log.cause() or ""

    @contextmanager
    def serve(self, *args):
        command = [self.binary, "-m", self.model, "-t", "1", "-c", "512", "--no-warmup", *args]
        command += ["--slot-save-path", self.folder, "--metrics"]
        if self.era == "ik":
            command += ["--api-key", KEY, "--threads-http", "32"]
        else:
            command += ["--chat-template", "chatml"]  # the tiny model's own makes it think
        # The real server drops a connection after a stream, although it promises to keep it.
        headers = {"Authorization": f"Bearer {KEY}", "Connection": "close"}
        with (
            real.launched(command, env={"LLAMA_API_KEY": KEY}) as server,
            httpx.Client(base_url=server.url, headers=headers, timeout=120) as client,
        ):
            client.output = server.output
            yield client


def make_fake(era, folder):
    return Build(era, fake_binary(folder, era=era), fake_model(folder), folder)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((kind, era), id=f"{kind}-{era}", marks=marks)
        for kind, eras, marks in (("fake", ERAS, []), ("real", real.ERAS, [pytest.mark.real]))
        for era in eras
    ],
)
def build(request, tmp_path_factory):
    kind, era = request.param
    folder = tmp_path_factory.mktemp("build")
    if kind == "fake":
        return make_fake(era, folder)
    return Build(era, real.llama_server(era), real.tiny_model("moe"), folder)


@pytest.fixture(scope="module")
def off(build):
    with build.serve("-np", "1", "--alias", "small") as client:
        yield client


@pytest.fixture(scope="module")
def drafting(build):
    flags = {"old": "--draft-max 3 --draft-p-min 0", "ik": "--spec-type draft:n_max=3,p_min=0"}
    usual = "--spec-type draft-simple --spec-draft-n-max 3 --draft-p-min 0 -lv 4"
    with build.serve(
        "-np", "1", "-md", build.model, *flags.get(build.era, usual).split()
    ) as client:
        yield client


def post(client, path=CHAT, **body):
    defaults = {"temperature": 0, "max_tokens": 2, "max_output_tokens": 2}
    if path == "/v1/responses":
        defaults["input"] = COUNT
    elif path in (CHAT, "/v1/messages"):
        defaults["messages"] = COUNT
    else:
        defaults["prompt"] = "1, 2, 3,"
    return client.post(path, json=defaults | body)


def ask(client, path=CHAT, **body):
    return post(client, path, **body).raise_for_status().json()


def events(response):
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def chat_stream(client, **body):
    *chunks, done = events(post(client, stream=True, **body))
    assert done == "[DONE]"
    return chunks


def streamed_text(chunks):
    return "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks if c["choices"])


def shape(value):
    """Keys and types, without the values."""
    if isinstance(value, dict):
        opaque = {"generation_settings"}
        named = {"type", "object", "role", "finish_reason", "stop_reason", "status", "stop_type"}
        return {k: v if k in named else k in opaque or shape(v) for k, v in value.items()}
    if isinstance(value, list):
        return list(map(shape, value))
    return "number" if type(value) in (int, float) else type(value).__name__


def slot_action(client, action, name):
    """ik_llama.cpp may lose the reply to a quick one."""
    for timeout in (1, 1, 1, 2, 2, 4, 4, 8):
        with suppress(httpx.ReadTimeout):
            return client.post(
                f"/slots/0?action={action}", json={"filename": name}, timeout=timeout
            )
    raise AssertionError(f"{action} was never answered")


def cached_by(reply):
    return reply["tokens_evaluated"] - reply["timings"]["prompt_n"]


def skip_on(build, *eras):
    if build.era in eras:
        pytest.skip(f"the gateway does not rely on this in the dialect {build.era}")


def counters(client):
    pairs = re.findall(r"^llamacpp:(\w+) (\S+)$", client.get("/metrics").text, re.MULTILINE)
    return {name: float(value) for name, value in pairs}


def story(topic):
    return f"{topic} " * 12


@pytest.mark.real
@pytest.mark.parametrize("era", real.ERAS)
def test_replies_have_the_real_shape(era, tmp_path):
    if era in ("current", "ik"):
        pytest.skip("the fake has these dialects' quirks, but not their every field")
    genuine = Build(era, real.llama_server(era), real.tiny_model("moe"), tmp_path)
    watched = {"return_progress": True, "timings_per_token": True}
    streams = [{}, watched | {"stream_options": {"include_usage": True}}]
    with genuine.serve("-np", "1") as first, make_fake(era, tmp_path).serve("-np", "1") as second:
        for path in (CHAT, "/v1/completions", "/completion", "/v1/messages", "/v1/responses"):
            assert shape(ask(second, path)) == shape(ask(first, path)), path
            for extra in streams[: 1 if path == "/completion" else 2]:
                replies = [post(client, path, stream=True, **extra) for client in (first, second)]
                assert shape(events(replies[1])) == shape(events(replies[0])), (path, extra)
                names = [re.findall("^event: .*", reply.text, re.MULTILINE) for reply in replies]
                assert names[1] == names[0]


@pytest.mark.real
@pytest.mark.parametrize("era", real.ERAS)
def test_help_lists_the_real_flags(era, tmp_path):
    ours, theirs = (
        inspect_binary(Program(b)) for b in (fake_binary(tmp_path, era=era), real.llama_server(era))
    )
    flags = {name for name in ours.placeholders if not name.startswith("--fake-")}
    assert (
        flags <= theirs.placeholders.keys() if era == "ik" else flags == theirs.placeholders.keys()
    )
    assert set(ours.spec_types) == set(theirs.spec_types)
    assert dialect_of_binary(ours) is dialect_of_binary(theirs)
    for flag in ("--port", "-b"):
        assert ours.default_number(flag) == theirs.default_number(flag)
    assert not theirs.default_spec_types


def test_bad_command_lines_name_their_cause(build):
    cases = [(["--np", "2"], "error: invalid argument: --np")]
    if build.era == "ik":
        cases = [(["--np", "2"], "error: unknown argument: --np")]
    elif build.era != "old":
        cases.append((["--draft-max", "4"], 'error while handling argument "--draft-max"'))
    for args, line in cases:
        assert line in build.cause_of_failure(*args)


def test_a_model_that_does_not_load_is_named_as_the_cause(build):
    # Newer builds exit without flushing their log: under load, 1 start in 50 loses this line.
    causes = (build.cause_of_failure("-m", "absent.gguf", "--port", "0") for _ in range(8))
    assert any(re.search("error loading model: .* absent.gguf", cause) for cause in causes)


def test_new_builds_log_memory_only_when_verbose(build, off, drafting):
    assert ("KV buffer size" in off.output()) == (build.era in ("old", "ik"))
    assert len(loaded_models(drafting.output().splitlines())) == 2


def test_the_key_guards_all_but_health(off):
    wrong = {"Authorization": "Bearer wrong"}
    assert off.get("/health", headers=wrong).json()["status"] == "ok"
    refused = off.get("/props", headers=wrong)
    assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")


def test_it_describes_itself(build, off, drafting):
    props = off.get("/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (1, 512)
    assert off.get("/v1/models").json()["data"][0]["id"] == "small"
    assert (dialect_of_server(props).name == "ik_llama.cpp") == (build.era == "ik")
    skip_on(build, "ik")
    assert ask(off, model="other")["model"] == "small"
    assert [c.get("/slots").json()[0]["speculative"] for c in (off, drafting)] == [False, True]


def test_template_and_tokenizer_give_the_prompts_count(off):
    prompt = off.post("/apply-template", json={"messages": COUNT}).json()["prompt"]
    tokens = off.post("/tokenize", json={"content": prompt}).json()["tokens"]
    assert off.post("/detokenize", json={"tokens": tokens}).json()["content"] == prompt
    assert ask(off)["usage"]["prompt_tokens"] == len(tokens)
    counted = off.post("/v1/messages/count_tokens", json={"messages": COUNT}).json()
    assert counted == {"input_tokens": len(tokens)}


def test_errors_before_the_first_token_keep_their_status(build, off):
    skip_on(build, "ik")
    overflow = post(off, messages=[{"role": "user", "content": "a " * 600}], stream=True)
    error = overflow.json()["error"]
    assert overflow.status_code == 400
    assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 512)
    assert f"request ({error['n_prompt_tokens']} tokens) exceeds" in error["message"]
    assert post(off, n=2).status_code == 400
    assert post(off, messages=[*STARTED, STARTED[-1]]).status_code == 400
    assert off.post(CHAT, content=b"{x").status_code == 500


def test_only_old_builds_and_ik_honour_the_toggle(build, off, drafting):
    timings = ask(drafting, messages=STARTED, max_tokens=6)["timings"]
    assert 0 < timings["draft_n_accepted"] <= timings["draft_n"]
    toggled = ask(drafting, messages=STARTED, max_tokens=6, **{"speculative.n_max": 0})
    assert ("draft_n" in toggled["timings"]) == (build.era in ("new", "current"))
    assert "draft_n" not in ask(off)["timings"]


def test_a_draft_model_spoils_logprobs(build, off, drafting):
    skip_on(build, "ik")

    def later_logprobs(client):
        reply = ask(client, messages=STARTED, max_tokens=5, logprobs=True, top_logprobs=1)
        return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"][1:]]

    assert max(later_logprobs(off)) < 0
    assert 0.0 in later_logprobs(drafting)


def test_a_trailing_assistant_message_is_continued(build, off):
    fields = dialect_of_server(off.get("/props").json()).continuing
    whole = streamed_text(chat_stream(off, messages=STARTED, max_tokens=4, **fields))
    half = streamed_text(chat_stream(off, messages=STARTED, max_tokens=2, **fields))
    written = STARTED[-1]["content"] + half
    resumed = [*COUNT, {"role": "assistant", "content": written}]
    rest = streamed_text(chat_stream(off, messages=resumed, **fields))
    assert half + rest == whole
    echo = written if build.era == "current" else ""
    assert streamed_text(chat_stream(off, messages=resumed)) == echo + rest
    echo = written if build.era in ("new", "current") else ""
    assert ask(off, messages=resumed)["choices"][0]["message"]["content"] == echo + rest


def test_the_end_of_text_counts_as_a_token(off):
    chunks = chat_stream(off, max_tokens=100, grammar='root ::= "a"')
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    words = sum(bool(chunk["choices"][0]["delta"].get("content")) for chunk in chunks)
    assert chunks[-1]["timings"]["predicted_n"] == words + 1


def test_the_prompt_cache_outlives_the_slot(off):
    for topic in ("red", "blue", "red"):
        reply = ask(off, "/completion", prompt=story(topic))
    assert cached_by(reply) >= 12 and reply["timings"]["prompt_n"] == 1
    assert read_timings(reply["timings"]).cached_tokens == cached_by(reply)
    assert cached_by(ask(off, "/completion", prompt=story("red"), cache_prompt=False)) == 0


def test_naming_a_slot_bypasses_the_prompt_cache(build, off):
    skip_on(build, "current", "ik")
    for topic in ("cat", "dog", "cat"):
        reply = ask(off, "/completion", prompt=story(topic), id_slot=0)
    assert cached_by(reply) == 0


def test_a_slot_moves_between_processes(build, off, drafting):
    total = ask(off, "/completion", prompt=story("sun"))["tokens_evaluated"]
    saved = slot_action(off, "save", "moved").json()
    assert saved["n_saved"] == total + 1  # the last token sampled is not in the cache
    assert (build.folder / "moved.tokens.json").exists() == (build.era == "ik")
    slot_action(drafting, "erase", "").raise_for_status()
    assert slot_action(drafting, "restore", "moved").json()["n_restored"] == saved["n_saved"]
    streamed = {"stream": True, "return_progress": True}
    first, *_, last, _ = events(post(drafting, "/v1/completions", prompt=story("sun"), **streamed))
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == total - 1
    assert first.get("prompt_progress", {}).get("cache") == (
        None if build.era == "ik" else total - 1
    )


def test_a_failed_restore_empties_the_slot(build, off):
    skip_on(build, "ik")  # which loses the reply to a failure this quick
    ask(off)
    assert slot_action(off, "save", "../outside").status_code == 400
    assert slot_action(off, "restore", "absent").status_code == 400
    assert slot_action(off, "save", "empty").json()["n_saved"] == 0


def test_new_builds_clear_idle_slots_unless_told_not_to(build):
    skip_on(build, "ik")

    def slots_holding_a_prompt(*args):
        with build.serve(*args) as client:
            numbers = [ask(client, "/completion", prompt=story(t))["id_slot"] for t in ("up", "on")]
            assert len(client.get("/slots").json()) == 4
            saves = [
                client.post(f"/slots/{n}?action=save", json={"filename": "x"}) for n in numbers
            ]
            return {n for n, save in zip(numbers, saves, strict=True) if save.json()["n_saved"]}

    if build.era != "old":
        assert slots_holding_a_prompt() == {2}
    keep = ["--no-cache-idle-slots"] if build.era != "old" else []
    assert slots_holding_a_prompt(*keep) == {3, 2}


def test_a_client_that_leaves_frees_the_slot(build):
    # An answer so long that even a tiny model is far from its end when the client leaves.
    messages = [{"role": "user", "content": "[fake speed=20]"}]
    body = {"messages": messages, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with build.serve("-np", "1", "-c", "4096") as client:
        ask(client)
        is_busy = dialect_of_server(client.get("/props").json()).is_busy
        before = client.get("/slots").json()[0]["id_task"]
        with client.stream("POST", CHAT, json=body) as response:
            lines = response.iter_lines()
            next(lines)
            slot = client.get("/slots").json()[0]
            assert is_busy(slot) and slot["id_task"] != before
        while is_busy(slot := client.get("/slots").json()[0]):
            time.sleep(0.05)
    state = slot["next_token"]
    assert (state[0] if isinstance(state, list) else state)["n_decoded"] < body["max_tokens"]


def test_metrics_add_up_the_timings(off):
    before = counters(off)
    timings = ask(off, "/completion", prompt=story("tea"), max_tokens=3)["timings"]
    grown = {name: value - before[name] for name, value in counters(off).items()}
    assert grown["prompt_tokens_total"] == timings["prompt_n"]
    assert grown["tokens_predicted_total"] == timings["predicted_n"] == 3


def test_a_tiny_task_moves_a_slots_content_out_of_a_restores_way(off):
    ask(off, "/completion", prompt=story("sea"))
    slot_action(off, "save", "sea").raise_for_status()
    ask(off, "/completion", prompt=story("ice"))
    ask(off, "/completion", prompt="~", max_tokens=1)
    slot_action(off, "restore", "sea").raise_for_status()
    for topic in ("sea", "ice"):
        assert ask(off, "/completion", prompt=story(topic))["timings"]["prompt_n"] == 1


def test_a_server_with_other_cache_types_and_several_slots(build, off):
    skip_on(build, "ik")
    ask(off, "/completion", prompt=story("map"))
    slot_action(off, "save", "f16").raise_for_status()
    with build.serve("-np", "2", "-ctk", "q8_0") as client:
        assert slot_action(client, "restore", "f16").status_code == 400
        for topic in ("up", "on", "up"):
            used = ask(client, "/completion", prompt=story(topic))["id_slot"]
            slots = client.get("/slots").json()
            assert max(slots, key=lambda slot: slot.get("id_task", -1))["id"] == used
        assert [slot["n_ctx"] for slot in slots] == [256, 256]
        filled = ask(client, "/v1/completions", prompt="a " * 250, max_tokens=50, ignore_eos=True)
    assert filled["choices"][0]["finish_reason"] == "length"
    assert filled["usage"]["total_tokens"] == 256


def test_a_restore_aborts_a_new_builds_used_drafter_unless_the_slot_is_erased_first(build, off):
    skip_on(build, "current", "ik")
    ask(off, "/completion", prompt=story("oak"))
    slot_action(off, "save", "oak").raise_for_status()

    def cached_after(client, *actions):
        ask(client, "/completion", prompt="~", max_tokens=1, cache_prompt=False)
        for action in actions:
            slot_action(client, action, "oak").raise_for_status()
        return ask(client, "/completion", prompt=story("oak"))["timings"]["cache_n"]

    with build.serve("-np", "1", "-md", build.model, "--cache-ram", "0") as client:
        assert cached_after(client, "erase", "restore") >= 12
        if build.era == "old":
            assert cached_after(client, "restore") >= 12
            return
        with pytest.raises(httpx.TransportError):
            cached_after(client, "restore")
