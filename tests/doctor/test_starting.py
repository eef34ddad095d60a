import json

import psutil
import pytest

from draftgate.cli.main import main
from draftgate.doctor import trial
from draftgate.state.lock import StateLock
from tests.support import real
from tests.support.fake_llama import fake_binary, fake_server, launches
from tests.support.gguf_files import write_model

DRAFTER = "-md d.gguf"


@pytest.fixture
def one_short_run(monkeypatch):
    monkeypatch.setattr(trial, "QUICK_SECONDS", 0)


@pytest.fixture
def start(doctor, tmp_path):
    """Starts a fake whose drafting launches have these --fake-* flags."""
    write_model(tmp_path / "m.gguf", layers=2, layer_mib=64, keys={"context_length": 512})
    write_model(tmp_path / "d.gguf", layers=2, layer_mib=1)

    def start(*flags, era="new", **profiles):
        binary = fake_binary(tmp_path, "--fake-time-scale", 0.001, era=era, when={"-md": flags})
        report = doctor(binary, "-m m.gguf", start=True, p=DRAFTER, **profiles)
        assert not any(psutil.pid_exists(launch.pid) for launch in launches(binary))
        return report

    return start


@pytest.mark.parametrize(("era", "toggle"), [("new", "no-toggle"), ("old", "toggle-works")])
def test_a_healthy_set_up(start, era, toggle):
    report = start(era=era)
    assert report.problems == []
    assert report[toggle] and report["handoff-works"]


@pytest.mark.parametrize(
    ("flags", "code", "says"),
    [
        (["--fake-fail", "tensor 'a' has offset 64, expected 32"], "needs-fork", "expected 32"),
        (["--fake-fail", "cudaMalloc failed: out of memory"], "out-of-memory", "The drafter"),
        (["--fake-fail", "failed to create MTP context"], "load-failed", "MTP context"),
        (["--fake-never-drafts"], "never-drafts", "does not support speculation"),
        (["--fake-error-on", "*"], "no-answer", "It loads, but"),
        (["--fake-draft-speed", 200, "--fake-acceptance", 0.96], "slower-than-off", "-ngld 99"),
        (["--fake-log", "failed to initialize CUDA: no device"], "gpu-unused", "from the CPU"),
        (["--fake-device", "CUDA0", "--fake-gpu-layers", "20"], "partly-on-cpu", "-ngl 99"),
        (["--fake-restore-fails"], "handoff-fails", "from off does not work"),
    ],
)
def test_faults_of_a_drafter(start, flags, code, says):
    report = start(*flags)
    assert report.problems == [code]
    assert " m@p: " in report[code] and says in report[code]


def test_a_slow_head_is_not_told_to_move_a_drafter_that_it_lacks(doctor, tmp_path):
    write_model(tmp_path / "m.gguf", layers=2, layer_mib=1, head=True)
    slow = ["--fake-draft-speed", 200, "--fake-acceptance", 0.96]
    binary = fake_binary(tmp_path, "--fake-time-scale", 0.001, when={"draft-mtp": slow})
    report = doctor(binary, "-m m.gguf -c 512", start=True, p="--spec-type draft-mtp")
    assert "shorter drafts" in report["slower-than-off"]


def test_a_toggle_needs_no_hand_off_from_off(start):
    report = start("--fake-restore-fails", era="old")
    assert report.problems == [] and "the toggle needs none" in report["handoff-fails"]


def test_a_hybrid_model_without_hand_off_is_healthy(start):
    report = start("--fake-hybrid", "--fake-log", "llama_memory_recurrent: size = 1 MiB")
    assert report.problems == [] and report["handoff-fails"].startswith("note")


def test_one_profiles_missing_file_does_not_stop_the_others(start):
    with fake_server() as server:
        closed = f"http://127.0.0.1:{real.free_port()}"
        report = start(lost="-md lost.gguf", up={"url": server.url}, down={"url": closed})
    assert report.problems == ["missing-file", "unreachable"]
    assert "m@p" in report["speed"] and "m@up" in report["attached"]


def test_a_running_gateway_is_named(start, tmp_path):
    with StateLock(tmp_path / "state", "serve"):
        assert "serve" in start()["cannot-start"]


@pytest.mark.real
@pytest.mark.parametrize("build", real.ERAS)
def test_a_healthy_real_set_up_gets_no_warning(doctor, one_short_run, build):
    toggle = "toggle-works" if build in ("old", "ik") else "no-toggle"
    args = ["-m", real.model("135m-q8"), "-c", 1024, "-t", 1]
    report = doctor(real.llama_server(build), args, start=True, p="--spec-type ngram-simple")
    assert report.problems == []
    assert report[toggle] and report["handoff-works"]


@pytest.mark.real
def test_real_drafters_that_need_a_fork_never_draft_or_are_slower(doctor, one_short_run, tmp_path):
    tiny = real.tiny_model("moe", real.WHOLE_VOCABULARY)
    data = tiny.read_bytes()
    (tmp_path / "fork.gguf").write_bytes(data[:256].replace(b"qwen3", b"ggfrk", 1) + data[256:])
    report = doctor(
        real.llama_server(),
        ["-m", tiny, "-c", 1024, "-t", 1],
        start=True,
        fork="-md fork.gguf",
        idle="--spec-type ngram-simple --spec-ngram-simple-size-n 500",
        # It drafts 2 wrong tokens for each one, with a model many times the target's size.
        slow={"args": ["-md", real.model("135m-q8"), "--draft-max", 2, "--draft-p-min", 0]},
    )
    assert report.problems == ["needs-fork", "never-drafts", "slower-than-off"]
    assert "m@fork" in report["needs-fork"] and "unknown model architecture" in report["needs-fork"]
    assert "m@idle" in report["never-drafts"] and "m@slow" in report["slower-than-off"]


def cli(capsys, *args):
    with pytest.raises(SystemExit) as exit_:
        main(["doctor", *map(str, args)])
    return exit_.value.code, capsys.readouterr().out


def test_the_command_line(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "m.gguf", layers=1, layer_mib=1, keys={"context_length": 512})
    command = [fake_binary(tmp_path), "-m", "m.gguf", "--api-key", "sk-secret", "-a", "[red]m"]
    status, text = cli(capsys, *command)
    assert status == 0 and "([red]m@off)" in text and "Found nothing wrong" in text
    status, text = cli(capsys, "--json", *command, "-md", "lost.gguf")
    report = json.loads(text)
    assert (status, report["ok"]) == (1, False) and "secret" not in text
    assert list(report["findings"][0]) == ["level", "code", "cause", "fix", "where"]
    (tmp_path / "draftgate.yaml").write_text("modles: {}")
    status, text = cli(capsys, "--json")
    assert (status, json.loads(text)["findings"][0]["fix"]) == (2, "Did you mean models?")
