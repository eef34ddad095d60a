import io
import json

import pytest
import respx

from draftgate.cli.main import main
from tests.support import gateway
from tests.support.fake_llama import fake_binary, fake_model, fake_server
from tests.support.real import free_port

KEY = "open-sesame"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("status")
    speeds = ["--fake-speed", "40", "--fake-draft-speed", "80", "--fake-time-scale", "0.01"]
    model = {
        "args": ["-m", str(fake_model(folder))],
        "profiles": {"draft": {"args": "--spec-type ngram-simple"}},
    }
    config = {
        "api_keys": [KEY],
        "probe": False,
        "llama_server": str(fake_binary(folder, *speeds)),
        "models": {"[red]glimmer": model},
    }
    with gateway.serve(folder, config) as server:
        for profile in ("off", "draft"):
            server.chat(profile, pin=profile).raise_for_status()
        yield server


@pytest.fixture
def status(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main(["status", *args])
        captured = capsys.readouterr()
        return ended.value.code, captured.out + captured.err

    return run


def test_it_prints_the_learned_table_with_the_fastest_first(status, server):
    code, output = status("--url", server.url, "--api-key", KEY)
    assert code == 0 and "[red]glimmer" in output
    draft, off = (line.split() for line in output.splitlines() if " first " in line)
    assert (draft[:4], off[:4]) == (["512", "first", "draft", "1"], ["512", "first", "off", "1"])
    assert float(off[4]) == pytest.approx(40, rel=0.1)
    assert float(draft[5].removesuffix("x")) == pytest.approx(2, rel=0.1)


def test_the_verdict_heads_it_and_the_best_command_ends_it(status, server):
    lines = status("--url", server.url, "--api-key", KEY)[1].splitlines()
    model = server.model()
    assert (lines[1], lines[-1].strip()) == (model["gain"]["verdict"], model["best_command"])


@pytest.mark.parametrize("written", [KEY, f"{KEY}, other", f'["{KEY}"]'])
def test_the_key_comes_from_the_environment(status, server, monkeypatch, written):
    monkeypatch.setenv("DRAFTGATE_API_KEYS", written)
    code, output = status("--url", server.url, "--json")
    assert code == 0 and list(json.loads(output)["models"]) == ["[red]glimmer"]


def test_the_key_comes_from_dot_env(status, server, tmp_path):
    (tmp_path / ".env").write_bytes(f'\ufeffDRAFTGATE_API_KEYS="{KEY}"\r\n'.encode())
    assert status("--url", server.url)[0] == 0


@pytest.mark.parametrize("form", ["{}", "http://{}/", "http://{}/v1", "http://{}/draftgate/"])
def test_the_address_is_taken_as_people_have_it(status, server, form):
    url = form.format(server.url.removeprefix("http://"))
    assert status("--url", url, "--api-key", KEY)[0] == 0


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ([], 1, "asks for a key"),
        (["--api-key", "wrong"], 1, "refused the key"),
        (["--api-key", "two\nlines"], 2, "line break"),
        (["--url", "ftp://127.0.0.1"], 2, "is not an address"),
        (["--url", "127.0.0.1:port"], 2, "is not an address"),
    ],
)
def test_a_mistake_is_named(status, server, args, code, message):
    result = status("--url", server.url, *args)
    assert result[0] == code and message in result[1]


def test_no_gateway_at_the_address_is_said_so(status):
    code, output = status("--url", f"127.0.0.1:{free_port()}")
    assert code == 1 and "Start the gateway" in output
    with fake_server() as bare:
        code, output = status("--url", bare.url)
    assert code == 1 and "answered 404" in output


def test_a_row_fits_a_narrow_terminal(status, server, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    known = server.status()
    [row] = known["models"]["[red]glimmer"]["profiles"]["draft"]["speeds"]
    row.update(context=131072, turn="follow-up")
    with respx.mock:
        respx.get(f"{server.url}/draftgate/status").respond(json=known)
        assert "131072 follow-up draft" in " ".join(status("--url", server.url)[1].split())


def test_a_legacy_code_page_loses_only_the_letters_that_it_lacks(status, server, monkeypatch):
    known = server.status()
    known["models"] = {"通义": known["models"]["[red]glimmer"]}
    with respx.mock, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
        respx.get(f"{server.url}/draftgate/status").respond(json=known)
        assert status("--url", server.url)[0] == 0
    assert stream.buffer.getvalue().startswith(b"??")


def test_an_error_line_cannot_steer_the_terminal(status, server):
    known = server.status()
    for profile in known["models"]["[red]glimmer"]["profiles"].values():
        profile.update(state="failed", error="out of \x1b[2J[/memory]", speeds=[])
    with respx.mock:
        respx.get(f"{server.url}/draftgate/status").respond(json=known)
        code, output = status("--url", server.url)
    assert code == 0 and "\x1b" not in output
    assert "[/memory]" in output and "No speeds yet" in output
