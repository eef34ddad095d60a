"""Configs on the fake llama-server, and ways to read what a gateway answered."""

import json
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.fake_llama import fake_binary, fake_model, launches, received
from tests.support.gateway import user
from tests.support.virtual import processes

CHAT = "/v1/chat/completions"
# A slow read, so that a pause of this machine before the first token does not pass for a collapse.
TRUSTED_DRAFTER = ("--fake-speed", 300, "--fake-draft-speed", 900, "--fake-prefill-speed", 800)


@dataclass
class Scene:
    config: dict
    binary: Path

    @property
    def model(self):
        return self.config["models"]["m"]

    def launches(self):
        return launches(self.binary)

    def alive(self):
        return [launch for launch in self.launches() if is_alive(launch.pid)]

    def received(self, path=CHAT):
        return received(self.binary, path)


def scene(tmp_path, *flags, drafting=(), draft=None, args="", era="new", alone=False, **settings):
    """A model `m` with the profiles `draft` and `off`. `alone`: only one of them fits."""
    binary = fake_binary(tmp_path, *flags, era=era, when={"-md": drafting})
    drafter = fake_model(tmp_path, "drafter.gguf")
    profiles = {"draft": {"args": ["-md", str(drafter)], **(draft or {})}, "off": {}}
    if alone:
        settings["memory"] = "3GiB"
        for profile in profiles.values():
            profile["memory"] = "2GiB"
    model = {"args": ["-m", str(fake_model(tmp_path)), *args.split()], "profiles": profiles}
    return Scene({"llama_server": str(binary), "models": {"m": model}, **settings}, binary)


def is_alive(pid):
    if pid in processes.alive:
        return True
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def filler(tokens, word="lorem"):
    return f"{word} " * tokens


def next_turn(messages, reply, text="Go on."):
    return [*messages, {"role": "assistant", "content": text_of(reply)}, *user(text)]


def events_of(reply):
    lines = reply.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def text_of(reply):
    """Of chat or completions, streamed or not."""
    streamed = reply.headers["content-type"].startswith("text/event-stream")
    events = events_of(reply) if streamed else [reply.json()]
    choices = [choice for event in events for choice in event.get("choices", ())]
    parts = [c.get("text") or c.get("delta", c.get("message", {})).get("content") for c in choices]
    return "".join(filter(None, parts))


def route_of(reply):
    return reply.headers["x-draftgate-profile"], reply.headers["x-draftgate-reason"]


def profiles_tried(gateway):
    """By the latest request."""
    return [attempt["profile"] for attempt in gateway.requests()[0]["attempts"]]
