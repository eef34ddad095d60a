"""`draftgate report`, which people post in public."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.cli.report import _public, _text
from tests.support.fake_llama import fake_binary
from tests.support.forks import finished
from tests.support.gateway import run, wait_until
from tests.support.searches import HEAD, SPEEDS, headed_model


def test_it_has_the_findings_and_nothing_private(tmp_path, monkeypatch):
    home = tmp_path / "Jo Doe"
    home.mkdir()
    failure = ["--fake-fail", f"error loading model: {home}/x.gguf"]
    when = {"draft-mtp": HEAD, "ngram-mod": failure}
    binary = fake_binary(home, *SPEEDS.split(), "--fake-device", "CUDA0", when=when)
    private = ["--api-key", "hunter2", "--chat-template-kwargs", '{"persona": "my diary"}']
    command = [binary, "-m", headed_model(home), "-c", 4096, "--alias", "jodoe-box", *private]
    env = {"DRAFTGATE_IDLE_AFTER": "0.05", "HOME": str(home), "LOGNAME": "jodoe"}
    with run(tmp_path, *command, env=env, key="hunter2") as gateway:
        gateway.chat("my diary")
        wait_until(lambda: "mtp-n3" in str(gateway.model()["search"]["measured"]), 60)
        wait_until(lambda: gateway.model()["search"]["dropped"], 60, gateway.output)
        for name, value in (env | {"DRAFTGATE_STATE_DIR": str(gateway.state_dir)}).items():
            monkeypatch.setenv(name, value)
        status, text, errors = finished(tmp_path, "report")
    assert status == 0, errors
    assert "- gpu0: Fake GPU, 32.0 GiB" in text and "llama-server -m model.gguf -c 4096" in text
    assert "| --spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0 | 1." in text
    assert "error loading model: x.gguf" in text and "CUDA0 model buffer size" in text
    assert not [word for word in ("hunter2", "diary", "jodoe", "Doe", "/tmp") if word in text]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("-md '/home/Al Bo/models/d.gguf'", "-md 'd.gguf'"),
        (r"from C:\Users\Al Bo\d.gguf", "from d.gguf"),
        ("-hf org/repo:Q4_K_M, offloaded 5/5", "-hf org/repo:Q4_K_M, offloaded 5/5"),
    ],
)
def test_a_file_goes_by_its_name_alone(text, shown):
    assert _public(text) == shown


@given(st.text(st.sampled_from("a|<`\\\n\x1b/ ")))
def test_text_stays_in_its_cell(text):
    shown = _text(text).replace("\\\\", "")
    assert shown.isprintable() and all(shown.count(c) == shown.count(f"\\{c}") for c in "|<`")
