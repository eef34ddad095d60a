"""The idle search on a real llama-server, with room for one process."""

import re

import pytest

from tests.service.test_real_moves import NO_THINKING, text
from tests.support import gateway as gateways
from tests.support import real
from tests.support.gateway import user
from tests.support.searches import wait_for_the_end

pytestmark = [pytest.mark.real, pytest.mark.skipif(real.ERA == "old", reason="it has no MTP")]


@pytest.mark.parametrize("flags", [("-r", " "), ("--grammar", 'root ::= " child"')])
def test_a_command_that_ends_answers_early_does_not_make_a_probe_abort(tmp_path, flags):
    command = [real.llama_server(), "-m", real.tiny_model("hybrid"), "-c", 1024, "-t", 1, *flags]
    with gateways.run(tmp_path, *command, env={"DRAFTGATE_IDLE_AFTER": "never"}) as gateway:
        gateway.chat("Hello", pin="ngram", max_tokens=4).raise_for_status()
        assert "error" not in gateway.output()


def test_run_measures_the_head_and_a_turn_after_the_swaps_finds_its_cache(tmp_path):
    command = [real.llama_server(), "-m", real.tiny_model("hybrid-mtp"), "-c", 4096, "-t", 1]
    env = {"DRAFTGATE_IDLE_AFTER": "1", "DRAFTGATE_MEMORY": "1MiB"}
    with gateways.run(tmp_path, *command, "--jinja", "--temp", 0, env=env) as gateway:
        talk, first = user(text(1, 600)), gateway.profiles()["off"]["pid"]
        for turn in range(6):
            reply = gateway.chat(talk, max_tokens=16, **NO_THINKING).raise_for_status().json()
            talk += [reply["choices"][0]["message"], *user(text(turn, 20))]

        search = wait_for_the_end(gateway, timeout=240)
        measured = {each["profile"] for each in search["measured"]}
        assert {"off", "ngram", "mtp-n3"} <= measured
        assert len([name for name in measured if re.fullmatch(r"mtp-n\d+", name)]) > 1
        assert all(row["requests"] for row in search["measured"] if row["profile"] != "off")
        assert gateway.profiles()[search["winner"]]["pid"] not in (None, first)
        usage = gateway.chat(talk, max_tokens=8, **NO_THINKING).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * usage["prompt_tokens"]
