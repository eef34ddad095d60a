"""`draftgate demo` as a user runs it, with the fake on PATH and the models already cached."""

import json
import os
import re
import shlex
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from draftgate.demo.cache import cache_folder
from draftgate.demo.settings import DRAFTER, TARGET
from tests.support.fake_llama import answer, fake_binary, fake_model, launches, received
from tests.support.forks import Forked, finished
from tests.support.gateway import wait_until
from tests.support.real import START_TIMEOUT, free_port

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="its cache folder cannot be moved")

SPEEDS = ("--fake-tokens", 100, "--fake-speed", 400, "--fake-prefill-speed", 4000)
DRAFTERS = {"-md": ["--fake-draft-speed", 100], "ngram-simple": ["--fake-draft-speed", 1200]}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "a user's home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*flags, when=DRAFTERS, era="new"):
        for model in (TARGET, DRAFTER):
            path = model.path_in(cache_folder())
            path.parent.mkdir(parents=True, exist_ok=True)
            fake_model(path.parent, path.name)
        binary = fake_binary(tmp_path, *SPEEDS, *flags, when=when, era=era)
        monkeypatch.setenv("PATH", str(binary.parent), prepend=os.pathsep)
        return binary

    return install


@contextmanager
def demo(tmp_path, *args, until="until Ctrl+C"):
    """Gives the output up to `until`, then stops the demo as Ctrl+C does."""
    log = tmp_path / "demo.log"
    log.touch()
    command = ["demo", "--listen", f"127.0.0.1:{free_port()}", *args]
    process = Forked(command, tmp_path, dict(os.environ), log)
    try:
        wait_until(lambda: until in log.read_text() or process.poll(), START_TIMEOUT, log.read_text)
        assert until in log.read_text()
        yield log.read_text()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0, log.read_text()
        assert "Traceback" not in log.read_text()
        assert not list(tmp_path.glob("draftgate-demo-*"))
    finally:
        process.kill()
        process.wait()


def rows(output):
    return [line.split() for line in re.findall(r"^  (?:edit|story) .*", output, re.MULTILINE)]


def send_curl_line(output, **headers):
    words = shlex.split(re.search(r"curl .*", output)[0])
    reply = httpx.post(words[2], json=json.loads(words[-1]), headers=headers, timeout=60)
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


def test_the_tour_shows_what_was_measured_and_the_curl_line_works(install, tmp_path):
    binary = install()
    with demo(tmp_path) as output:
        assert send_curl_line(output) == answer(40)
    assert (tmp_path / "demo.log").read_text().count(" tokens in ") == 1  # the curl line's
    pinned, routed = rows(output)[:6], rows(output)[6:]
    assert [row[:3] for row in pinned] == [
        [work, profile, "pinned"]
        for work in ("edit", "story")
        for profile in ("off", "draft", "ngram")
    ]
    assert [row[6] for row in pinned] == ["1.00x", "0.25x", "3.00x"] * 2
    assert [row[7] for row in pinned[:3]] == ["-", "70%", "70%"]
    assert [row[:3] for row in routed] == [["edit", "ngram", "best"], ["story", "ngram", "best"]]
    assert "edit: ngram, predicted to finish soonest (ngram " in output
    assert re.search(r"your command:\s+.*llama-server.* -m .* -md ", output)
    assert "No verdict yet: 2 requests wait for an audit" in output
    assert not any(psutil.pid_exists(launch.pid) for launch in launches(binary))


def test_no_tour_sends_nothing_and_an_old_binary_serves(install, tmp_path):
    binary = install(era="old")
    with demo(tmp_path, "--no-tour") as output:
        assert not any("lighthouse" in str(request["body"]) for request in received(binary))
        assert send_curl_line(output) == answer(40)
    assert not rows(output)


def test_a_profile_that_fails_is_shown_and_a_key_is_not(install, tmp_path, monkeypatch):
    install(when={"-md": ["--fake-fail", "failed to load draft model"]})
    monkeypatch.setenv("DRAFTGATE_API_KEYS", "sesame")
    with demo(tmp_path) as output:
        assert send_curl_line(output, Authorization="Bearer sesame")
    assert [row[1] for row in rows(output) if "failed:" in row] == ["draft", "draft"]
    assert len(rows(output)) == 8
    assert "YOUR_KEY" in output and "sesame" not in output


def test_ctrl_c_ends_the_tour(install, tmp_path):
    binary = install("--fake-hang-on", "lighthouse", "--fake-fault-after", 1)
    with demo(tmp_path, until="  edit   ngram"):
        pass
    assert "curl" not in (tmp_path / "demo.log").read_text()
    assert not any(psutil.pid_exists(launch.pid) for launch in launches(binary))


def test_a_bad_address_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(fake_binary(tmp_path).parent), prepend=os.pathsep)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for address in ("127.0.0.1:port", f"127.0.0.1:{port}"):
            status, _, errors = finished(tmp_path, "demo", "--listen", address)
            assert status in (1, 2)
            assert "--listen" in errors and "Traceback" not in errors
    assert not cache_folder().exists()


def test_when_nothing_starts_the_logs_stay(install, tmp_path):
    install("--fake-fail", "unknown model architecture")
    status, _, errors = finished(tmp_path, "demo", "--listen", f"127.0.0.1:{free_port()}")
    assert status == 1 and "unknown model architecture" in errors
    assert list(Path(re.search(r"See (.*)\.$", errors)[1]).glob("*.log"))
