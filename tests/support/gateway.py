"""A gateway in a process of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from draftgate import clock
from tests.support.forks import Forked
from tests.support.real import free_port
from tests.support.virtual.loop import current_loop, sleep

START_TIMEOUT = 180


def wait_until(condition, timeout=90, what=None):
    """Returns the condition's first true value."""
    began = clock.now()
    while not (value := condition()):
        waited = clock.now() - began
        assert waited < timeout, what() if callable(what) else what or "timed out"
        # A look takes the CPU from what it waits for, so a long real wait has fewer of them.
        sleep(0.03 if current_loop() else min(0.2, 0.02 + waited / 20))
    return value


def user(text):
    return [{"role": "user", "content": text}]


@dataclass
class Gateway:
    url: str
    process: subprocess.Popen | Forked
    folder: Path
    key: str | None = None
    http: httpx.Client = field(init=False)

    def __post_init__(self):
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=120, trust_env=False, verify=False
        )

    @property
    def state_dir(self):
        return self.folder / "state"

    def output(self):
        return (self.folder / "gateway.log").read_text(errors="replace")

    def status(self):
        return self.http.get("/draftgate/status").raise_for_status().json()

    def model(self, name=None):
        models = self.status()["models"]
        return models[name or next(iter(models))]

    def profiles(self, model=None):
        return self.model(model)["profiles"]

    def requests(self):
        """Newest first."""
        return self.http.get("/draftgate/requests").raise_for_status().json()["requests"]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels. `draftgate_` may be left off."""
        name = name if name.startswith(("draftgate_", "process_")) else f"draftgate_{name}"
        text = self.http.get("/metrics").raise_for_status().text
        wanted = "\n".join(line for line in text.splitlines() if line.startswith(name))
        return sum(
            sample.value
            for family in text_string_to_metric_families(wanted)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def chat(self, messages, pin=None, **fields):
        messages = user(messages) if isinstance(messages, str) else messages
        headers = {"x-draftgate-profile": pin} if pin else {}
        return self.http.post(
            "/v1/chat/completions", json={"messages": messages, **fields}, headers=headers
        )

    def write_config(self, config):
        settings = {"listen": self.url.removeprefix("http://"), "state_dir": "state", **config}
        _write(self.folder, settings)

    def reload(self, config=None):
        if config:
            self.write_config(config)
        before = self.output().count("reloaded")
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.output().count("reloaded") > before, what=self.output)

    def wait_for_health(self, status=200):
        def answers():
            assert self.process.poll() is None, self.output()
            try:
                return self.http.get("/health").status_code == status
            except httpx.TransportError:
                return False

        wait_until(answers, START_TIMEOUT, self.output)


def _write(folder, settings):
    partial = folder / "draftgate.partial"
    partial.write_text(json.dumps(settings, default=str, indent=1))
    partial.replace(folder / "draftgate.yaml")


def _executed(args, folder, env, output):
    with output.open("ab") as file:
        return subprocess.Popen(
            [sys.executable, "-m", "draftgate", *args],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
        )


@contextmanager
def _started(start, folder, args, port, key, env, health):
    output = folder / "gateway.log"
    output.write_bytes(b"")
    env = {**os.environ, "DRAFTGATE_STATE_DIR": str(folder / "state"), **(env or {})}
    process = start(list(map(str, args)), folder, env, output)
    gateway = Gateway(f"http://127.0.0.1:{port}", process, folder, key)
    try:
        if health:
            gateway.wait_for_health(health)
        yield gateway
    finally:
        gateway.http.close()
        process.terminate()
        try:
            process.wait(45)
        except subprocess.TimeoutExpired:
            process.kill()
            raise
    assert "Traceback" not in gateway.output(), gateway.output()
    assert "fault in draftgate" not in gateway.output(), gateway.output()


def serve(folder, config, env=None, health=200, imports_anew=False, start=Forked):
    """`draftgate serve` on a config given as a dict. Its state is in `folder`/state."""
    port = free_port()
    _write(folder, {"listen": f"127.0.0.1:{port}", "state_dir": "state", **config})
    key = next(iter(config.get("api_keys", ())), None)
    return _started(_executed if imports_anew else start, folder, ["serve"], port, key, env, health)


def run(folder, *command, env=None, key=None, health=200, imports_anew=False, start=Forked):
    """`draftgate run COMMAND`, with a free --port added."""
    port = free_port()
    # Python reads its own variables only as it starts.
    if imports_anew or any(name.startswith("PYTHON") for name in env or ()):
        start = _executed
    return _started(start, folder, ["run", *command, "--port", port], port, key, env, health)
