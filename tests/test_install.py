"""draftgate as users get it: installed outside the checkout, with only what serving needs."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.fake_llama import answer, fake_binary, fake_model
from tests.support.gateway import Gateway
from tests.support.real import free_port

REPOSITORY = Path(__file__).parents[1]
SCRIPTS = "Scripts" if os.name == "nt" else "bin"


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(REPOSITORY / "app", folder / "app")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "test"]):
        call(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """One for both ways to install, so that the dependencies are compiled once."""
    folder = tmp_path_factory.mktemp("environment")
    call(find_uv_bin(), "venv", "--python", sys.executable, "env", cwd=folder)
    return folder / "env"


@pytest.fixture(scope="module", params=["wheel", "git"])
def scripts(request, repository, environment, tmp_path_factory):
    """The folder of commands of an environment that has draftgate and only what it asks for."""
    folder, uv = tmp_path_factory.mktemp(request.param), find_uv_bin()
    if request.param == "wheel":
        # This goes by way of the source archive, so that is checked too.
        call(uv, "build", "--python", sys.executable, "--out-dir", folder, cwd=repository)
        (source,) = folder.glob("*.whl")
    else:
        source = f"git+{repository.as_uri()}"
    call(uv, "pip", "install", "--exact", "--python", environment, source, cwd=folder)
    yield environment / SCRIPTS
    call(uv, "pip", "uninstall", "--python", environment, "draftgate", cwd=folder)


@contextmanager
def running(command, port, cwd):
    with (cwd / "gateway.log").open("wb") as output:
        process = subprocess.Popen(command, cwd=cwd, stdout=output, stderr=subprocess.STDOUT)
    try:
        gateway = Gateway(f"http://127.0.0.1:{port}", process, cwd)
        with gateway.http as client:
            gateway.wait_for_health()
            yield client
    finally:
        process.terminate()
        process.wait()


def assert_it_answers(client):
    body = {"model": "small", "messages": [{"role": "user", "content": "hello"}]}
    reply = client.post("/v1/chat/completions", json=body).raise_for_status()
    assert reply.json()["choices"][0]["message"]["content"] == answer()
    assert reply.headers["X-Draftgate-Profile"] in ("ngram", "off")


def test_serve_answers_and_has_its_status_page(scripts, tmp_path):
    port = free_port()
    profiles = {"ngram": {"args": "--spec-type ngram-simple"}}
    config = {
        "listen": f"127.0.0.1:{port}",
        "state_dir": "state",
        "llama_server": str(fake_binary(tmp_path)),
        "models": {"small": {"args": ["-m", str(fake_model(tmp_path))], "profiles": profiles}},
    }
    (tmp_path / "draftgate.yaml").write_text(json.dumps(config))
    with running([scripts / "draftgate", "serve"], port, tmp_path) as client:
        assert_it_answers(client)
        assert "<html" in client.get("/draftgate/").raise_for_status().text


def test_run_answers(scripts, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTGATE_STATE_DIR", str(tmp_path / "state"))
    port = free_port()
    command = [fake_binary(tmp_path), "-m", fake_model(tmp_path), "--port", str(port)]
    with running([scripts / "draftgate", "run", *command], port, tmp_path) as client:
        assert_it_answers(client)


def test_every_command_loads_without_the_extras(scripts, tmp_path):
    assert "simulate" in call(scripts / "python", "-m", "draftgate", "--help", cwd=tmp_path)


def test_the_demo_names_the_extra_it_lacks(scripts, tmp_path):
    result = subprocess.run([scripts / "draftgate", "demo"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "gguf" in result.stderr and ".[demo]" in result.stderr
    assert "Traceback" not in result.stderr
