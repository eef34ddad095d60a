"""Looking into a running gateway, and replacing its binary under it."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.support import gateway as gateways
from tests.support import real
from tests.support.fake_llama import answer, fake_binary
from tests.support.gateway import serve, user, wait_until
from tests.support.scenes import CHAT, scene, text_of


def draftgate(gateway, *args):
    """As in another terminal, in another folder."""
    env = {**os.environ, "DRAFTGATE_STATE_DIR": str(gateway.state_dir)}
    command = [sys.executable, "-m", "draftgate", *args]
    done = subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr
    return done.stdout or done.stderr


@pytest.mark.real
def test_the_log_tells_of_a_real_server_that_was_killed_in_mid_answer(tmp_path):
    command = [real.llama_server(), "-m", real.model("135m-q8"), "-c", 512, "-t", 1]
    command += ["--alias", "owl", "--api-key", "open-sesame", "--log-file", "own.log"]
    env = {"DRAFTGATE_PROBE": "false", "DRAFTGATE_SEARCH": "false"}
    # `doctor` reads the gateway's command line, which a fork lacks.
    with gateways.run(tmp_path, *command, key="open-sesame", env=env, imports_anew=True) as gateway:
        gateway.chat("zebra", max_tokens=2, grammar="zebra ::= (")  # the server quotes it
        body = {"messages": user("Count zebras."), "stream": True, "max_tokens": 40}
        pid = gateway.profiles()["off"]["pid"]
        pin = {"x-draftgate-profile": "off"}
        with gateway.http.stream(
            "POST", CHAT, json=body | {"ignore_eos": True}, headers=pin
        ) as reply:
            for number, _ in enumerate(filter(None, reply.iter_lines())):
                if number == 3:
                    os.kill(pid, signal.SIGKILL)
        model = gateway.model()
        findings = json.loads(draftgate(gateway, "doctor", "--json"))["findings"]
    assert any(f["code"] == "backend-died" and f["where"] == ["owl@off"] for f in findings)
    assert model["build"].startswith("b")
    port = gateway.url.rpartition(":")[2]
    assert f"--alias owl --api-key '***' --port {port}" in model["best_command"]

    said = draftgate(gateway, "logs", "owl")
    before, death, after = said.partition("error: owl@off: llama-server was ended by SIGKILL")
    assert death and "owl@off | " in before and "new prompt" in before
    assert "owl@off: starting" in after and " tokens in " in after
    assert "zebra" not in said and "sesame" not in said and "Serving at" not in said
    assert "no line about 'tit'" in draftgate(gateway, "logs", "tit")
    own = (tmp_path / "own.log").read_text()
    assert own.count("loading model '") >= 3 and "zebra ::= (" in own and "\0" not in own


def test_a_replaced_binary_is_taken_up_only_once_it_loads(tmp_path):
    setup = scene(tmp_path, alone=True, idle_after=0.3, explore=False, probe=False)

    def install(*flags):
        new = fake_binary(tmp_path, *flags)
        setup.binary.write_text(f'#!/bin/sh\nexec {shlex.quote(str(new))} "$@"\n')

    def pids():
        return {profile["pid"] for profile in gateway.profiles().values()} - {None}

    with serve(tmp_path, setup.config) as gateway:
        old = pids()
        install("--fake-fail", "unknown model architecture: 'owl'")
        wait_until(lambda: "failed" in {p["state"] for p in gateway.profiles().values()})
        assert "does not load: unknown model architecture" in gateway.model()["advice"][0]
        for pin in ("off", "draft"):
            gateway.chat("Hi", pin=pin)
        assert (text_of(gateway.chat("Hi")), pids()) == (answer(), old)

        setup.binary.unlink()
        setup.binary.symlink_to(setup.binary)
        wait_until(lambda: gateway.output().count("does not load") > 1, what=gateway.output)
        assert (text_of(gateway.chat("Hi")), pids()) == (answer(), old)

        setup.binary.unlink()
        setup.binary.touch(0o755)
        install("--fake-word", "new")
        wait_until(lambda: pids() - old, what=gateway.output)
        assert text_of(gateway.chat("Hi")) == answer(word="new")
        assert not any("replaced" in advice for advice in gateway.model()["advice"])
