import json
import os
import re
import signal
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest

from draftgate.bench.tune import sweep
from draftgate.bench.tune.progress import Progress
from draftgate.cli.main import main
from tests.support import gateway, real
from tests.support.fake_llama import fake_binary, fake_model, fake_server, launches, received
from tests.support.forks import Forked, finished

CHAT = "/v1/chat/completions"
CLIFF = (
    "--fake-speed 41 --fake-draft-speed 71 --fake-cliff 4096 --fake-cliff-speed 20 "
    "--fake-prefill-speed 700 --fake-tokens 300 --fake-time-scale 0.0005"
)
SMALL = ["--content", "prose", "--concurrency", "1", "--tokens", "32"]


def set_up(tmp_path, fake=CLIFF, when=None, **profiles):
    binary = fake_binary(tmp_path, *fake.split(), when=when)
    for name in ("model.gguf", "drafter.gguf"):
        fake_model(tmp_path, name)
    model = {
        "args": "-m model.gguf -c 16384",
        "profiles": {"dflash": {"args": "-md drafter.gguf"}, **profiles},
    }
    config = {"llama_server": str(binary), "state_dir": "state", "models": {"m": model}}
    (tmp_path / "draftgate.yaml").write_text(json.dumps(config))
    return binary, config


@contextmanager
def interrupted(tmp_path, *args, after):
    """Sends Ctrl-C once tune has said `after` and the body has run. Then fills in what it wrote."""
    output, errors, ended = tmp_path / "tune.out", tmp_path / "tune.err", SimpleNamespace()
    errors.touch()
    process = Forked(["tune", *map(str, args)], tmp_path, dict(os.environ), output, errors)
    try:
        gateway.wait_until(lambda: after in errors.read_text(), 120, errors.read_text)
        yield ended
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 1
        ended.output, ended.errors = output.read_text(), errors.read_text()
    finally:
        process.kill()  # or a failing test would wait for it for ever


def tune(tmp_path, *args, code=0):
    status, output, errors = finished(tmp_path, "tune", *args)
    assert (status, "Traceback" in errors) == (code, False), errors
    return output, errors


def results(tmp_path, *args):
    return next(iter(json.loads(tune(tmp_path, "--json", *args)[0])["models"].values()))


def test_a_gateway_routes_by_a_reported_cliff_until_live_traffic_overrules_it(tmp_path):
    binary, config = set_up(tmp_path)
    output, errors = tune(tmp_path, "--concurrency", "1")
    assert "dflash wins up to 4k (1.7× the speed of off); past it, off is 2.0× faster." in output
    assert f"{binary} -m model.gguf -c 16384 --alias m\n" in output
    assert re.search(r"falls from 71 to 20 tok/s between 3,9\d\d and 4,[23]\d\d tokens", output)
    assert "left)" in errors
    reports = {path.name for path in (tmp_path / "state/tune").glob("tune.*")}
    assert reports == {"tune.html", "tune.md", "tune.csv", "tune.json"}
    assert not any(psutil.pid_exists(launch.pid) for launch in launches(binary))

    with gateway.serve(tmp_path, config) as running:
        for number, (words, expected) in enumerate(
            [(7000, "off"), (3000, "dflash"), (4500, "off"), (200, "dflash"), (12000, "off")]
        ):
            message = {"role": "user", "content": f"{number} " + "sun " * words}
            body = {"model": "m", "messages": [message], "max_tokens": 200}
            headers = httpx.post(running.url + CHAT, json=body, timeout=60).headers
            routed = (headers["x-draftgate-profile"], headers["x-draftgate-reason"])
            assert routed == (expected, "best"), words

        for launch in launches(binary):
            if psutil.pid_exists(launch.pid):
                launch.change(draft_speed=10)
        later = [running.chat(f"{n} " + "moon " * 3000, max_tokens=200) for n in range(16)]
        assert [reply.headers["x-draftgate-profile"] for reply in later[-6:]].count("off") >= 5


def test_a_command_is_tuned_across_lengths_temperatures_and_streams(tmp_path):
    binary, _ = set_up(tmp_path, when={"--spec-draft-n-max": ["--fake-draft-speed", "90"]})
    options = "--depth 1k --content edit --tokens 32 --runs 2 --temperature 0 --draft-length 4"
    command = [binary, "-m", "model.gguf", "-md", "drafter.gguf", "-np", "2"]
    found = results(tmp_path, *options.split(), "--out", "here", *command)
    assert found["best_profile"] == "draft-n4"
    assert "--spec-draft-n-max 4" in found["command"]
    assert "not in your config" in found["advice"][-1]
    cells = {(c["profile"], c["turn"], c["concurrency"], c["temperature"]) for c in found["cells"]}
    assert len(cells) == len(found["cells"]) == 3 * 5
    assert {cell["runs"] for cell in found["cells"]} == {2}
    assert (tmp_path / "here/tune.html").exists()


def test_an_interrupted_tune_reports_what_it_has_and_resumes(tmp_path):
    binary, _ = set_up(tmp_path, when={"-md": ["--fake-hang-on", "*", "--fake-faulty-launches", 1]})
    with interrupted(tmp_path, *SMALL, "--max-depth", "4k", after="off: 4k, prose, run 3") as ended:
        gateway.wait_until(lambda: len(received(binary, CHAT)) == 14)  # the drafter's, which hangs
    assert "41.0" in ended.output
    assert ended.errors.endswith("Run the same command again to resume.\n")
    assert not any(psutil.pid_exists(launch.pid) for launch in launches(binary))

    def requests_of(*args):
        before = len(received(binary, CHAT))
        assert len(results(tmp_path, *SMALL, "--max-depth", "4k", *args)["cells"]) == 8
        return len(received(binary, CHAT)) - before

    assert requests_of() == 2 + 12
    assert requests_of() == 2 + 24  # that one finished, so this one starts afresh


def test_the_budget_ends_a_run_that_would_never_end(tmp_path, monkeypatch, capsys):
    set_up(tmp_path, when={"-md": ["--fake-hang-on", "Tell a long story"]})
    clock = SimpleNamespace(now=lambda: 0.0, unix_time=time.time)

    def doing(_, what):
        if "dflash: 1k" in what:  # the run that hangs begins just before the budget's end
            skipped = 1200 - 0.2 - time.monotonic()
            clock.now = lambda: time.monotonic() + skipped

    monkeypatch.setattr(sweep, "clock", clock)
    monkeypatch.setattr(Progress, "doing", doing)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["tune", *SMALL, "--depth", "1k", "--budget", "20m", "--json"])
    output, errors = capsys.readouterr()
    assert json.loads(output)["complete"] is False
    assert "The time budget ran out" in errors


def test_hopeless_crashing_and_broken_profiles_do_not_stop_the_others(tmp_path):
    set_up(
        tmp_path,
        slow={"args": "-md drafter.gguf --fake-draft-speed 2"},
        crashing={"args": "--spec-type ngram-mod --fake-draft-speed 500 --fake-crash-on Python"},
        broken={"args": "--spec-type ngram-simple --fake-fail 'unknown model architecture'"},
        idle={"args": "--spec-type ngram-map-k --fake-never-drafts"},
    )
    found = results(tmp_path, *SMALL, "--content", "code", "--depth", "1k")
    runs = {cell["profile"]: cell["runs"] for cell in found["cells"]}
    assert (runs["off"], runs["dflash"], runs["slow"], "broken" in runs) == (3, 3, 1, False)
    assert found["best_profile"] == "dflash"
    notes = "\n".join(found["notes"])
    assert "broken did not start: unknown model architecture" in notes
    assert "crashing: it failed at 1k" in notes
    assert "exited with code 134" in notes
    assert "idle: it never drafted" in notes


def test_an_attached_server_that_is_not_llama_cpp(tmp_path):
    with fake_server("--fake-vllm", "--fake-speed", "400") as server:
        config = {"models": {"m": {"profiles": {"off": {"url": server.url}}}}}
        (tmp_path / "draftgate.yaml").write_text(json.dumps(config))
        found = results(tmp_path, *SMALL, "--depth", "1k", "--runs", "1")
    assert [cell["generated_tokens"] for cell in found["cells"]] == [32, 32]
    assert (found["best_profile"], found["command"]) == ("off", None)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--depth deep", "--depth deep: expected a number of tokens"),
        ("--depth 1m", "past the limit of 16384"),
        ("--budget 0", "--budget 0: expected some time"),
        ("--content poetry", "expected prose, code or edit"),
        ("--temperature nan", "expected a number from 0 to 5"),
        ("--model other", "the models are m"),
        ("--out model.gguf", "Change --out"),
        ("--config draftgate.yaml llama-server -m model.gguf", "not both"),
    ],
)
def test_bad_options_are_named(tmp_path, args, message):
    set_up(tmp_path)
    assert message in tune(tmp_path, *args.split(), code=2)[1]


@pytest.mark.real
def test_on_a_real_server_prompts_are_cut_to_their_depth(tmp_path):
    args = ["-m", str(real.model("135m-q8")), "-c", "512", "-t", "1", "--temp", "0"]
    config = {"llama_server": str(real.llama_server()), "models": {"m": {"args": args}}}
    (tmp_path / "draftgate.yaml").write_text(json.dumps(config))
    options = "--content code --concurrency 1 --tokens 12 --runs 1"
    first, follow_up = results(tmp_path, *options.split())["cells"]
    assert first["prefill_tokens_per_second"] > 0
    assert first["generated_tokens"] == follow_up["generated_tokens"] == 12
    assert 384 < first["prompt_tokens"] < follow_up["prompt_tokens"] <= 512 - 12
