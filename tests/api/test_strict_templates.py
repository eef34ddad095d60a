"""Claude Code's and Codex's requests, on a template that refuses their system messages."""

from pathlib import Path

import httpx
import pytest

from tests.support import real
from tests.support.apis import CHAT, MESSAGES, RESPONSES
from tests.support.gateway import serve, user, wait_until
from tests.support.scenes import filler, scene
from tests.support.virtual import gateway as virtual

COUNTS = {
    CHAT: f"{CHAT}/input_tokens",
    MESSAGES: f"{MESSAGES}/count_tokens",
    RESPONSES: f"{RESPONSES}/input_tokens",
}


def request(path, stamp="a1f", **fields):
    system = f"x-anthropic-billing-header: cc_version=2.1.358.{stamp};\n{filler(40, 'the')}"
    items = [
        {"role": "developer", "content": "The sandbox is read-only."},
        *user("List the files."),
        {"type": "message", "role": "assistant", "content": "There are two."},
        {"role": "system", "content": "The date has changed."},
        *user("Open the first."),
    ]
    return {
        CHAT: {"messages": [{"role": "system", "content": system}, *items], "max_tokens": 2},
        MESSAGES: {"system": system, "messages": items, "max_tokens": 2},
        RESPONSES: {"instructions": system, "input": items, "max_output_tokens": 2},
    }[path] | fields


def check_served_counted_and_cached(gateway, path, *, counts, **fields):
    for stamp in ("a1f", "07c"):
        gateway.http.post(path, json=request(path, stamp, **fields)).raise_for_status()
    record = gateway.requests()[0]
    assert record["cached_tokens"] == record["context"] - 1
    if counts:
        counted = gateway.http.post(COUNTS[path], json=request(path, "longer.stamp")).json()
        assert counted["input_tokens"] == record["context"]


CASES = [*((path, {}) for path in COUNTS), (MESSAGES, {"stop_sequences": ["END"]})]


def test_requests_are_mended_and_the_template_is_asked_about_once(tmp_path):
    setup = scene(tmp_path, "--fake-strict-template", era="current", probe=False, explore=False)
    with virtual.serve(tmp_path, setup.config) as gateway:
        for path, fields in CASES:
            check_served_counted_and_cached(gateway, path, counts=True, model="m@off", **fields)
        asked = len(setup.received("/apply-template"))
        check_served_counted_and_cached(gateway, CHAT, counts=False, model="m@draft")
        assert len(setup.received("/apply-template")) == asked == 4


def test_a_lenient_template_gets_the_messages_as_they_are(tmp_path):
    setup = scene(tmp_path, probe=False)
    with virtual.serve(tmp_path, setup.config) as gateway:
        messages = request(CHAT)["messages"][1:]
        gateway.chat(messages).raise_for_status()
        assert setup.received()[-1]["body"]["messages"] == messages


def test_idle_work_sends_the_mended_request(tmp_path):
    setup = scene(tmp_path, "--fake-strict-template", idle_after=0.05)
    setup.model.pop("profiles")
    setup.model["search"] = True
    with virtual.serve(tmp_path, setup.config) as gateway:
        for number in range(20):
            body = request(MESSAGES, max_tokens=99, system=filler(1200, f"task{number}"))
            gateway.http.post(MESSAGES, json=body).raise_for_status()

        def sent():
            return [r for r in setup.received(None) if "The date has" in str(r["body"])]

        wait_until(lambda: len([r for r in sent() if r["outcome"]]) > 22, what=gateway.output)
        assert "error" not in [r["outcome"] for r in sent()]


@pytest.mark.real
def test_on_a_real_server(tmp_path):
    args = ["-m", real.model("135m-q8"), "-t", "1", "-c", "512", "-np", "1", "--jinja"]
    args += ["--chat-template-file", Path(__file__).with_name("strict.jinja")]
    config = {"llama_server": real.llama_server(), "models": {"m": {"args": args}}, "probe": False}
    with serve(tmp_path, config) as gateway, real.direct_server(*args) as direct:
        for path, fields in CASES:
            refusal = httpx.post(direct.url + path, json=request(path), trust_env=False)
            assert "Only the first message" in refusal.text
            counts = path == MESSAGES or real.ERA == "current"
            check_served_counted_and_cached(gateway, path, counts=counts, **fields)
