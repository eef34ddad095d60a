"""`run` among the programs that a user already has."""

import http.client
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from draftgate.cli.main import COMMANDS, main
from draftgate.config.command import config_from_command
from tests.support import gateway as gateways
from tests.support.apis import CHAT, request_for
from tests.support.fake_llama import answer, fake_binary, fake_model
from tests.support.gateway import serve, wait_until
from tests.support.scenes import scene, text_of
from tests.support.virtual import gateway as virtual

UNLOAD = "/draftgate/unload"
APP = "https://app.example"
OPEN_WEBUI = {"host": "host.docker.internal:8080", "authorization": "Bearer none"}
LAN_CLIENT = {"host": "gpubox.lan:8080", "x-stainless-os": "Linux"}


@pytest.fixture
def draftgate(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main(list(args))
        return ended.value.code, "".join(capsys.readouterr())

    return run


@contextmanager
def reverse_proxy(upstream):
    """As Go's, which llama-swap uses: it keeps the client's Host, and adds X-Forwarded-For."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            backend = http.client.HTTPConnection(upstream.removeprefix("http://"))
            backend.request("POST", self.path, body, {**self.headers, "X-Forwarded-For": "::1"})
            reply = backend.getresponse()
            self.send_response(reply.status)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.write(reply.read())
            backend.close()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_clients_keep_their_url_and_strangers_stay_out(tmp_path):
    command = [fake_binary(tmp_path, era="current"), "-m", fake_model(tmp_path)]
    env = {"DRAFTGATE_ALLOW_ANONYMOUS": "true"}  # as --host 0.0.0.0 sets it
    with gateways.run(tmp_path, *command, "--cors-origins", APP, env=env) as gateway:

        def status(headers, path=CHAT):
            body = {} if path == UNLOAD else request_for(CHAT, "Hi")
            return gateway.http.post(path, json=body, headers=headers).status_code

        assert [status(OPEN_WEBUI), status(LAN_CLIENT)] == [200, 200]
        assert [status({"host": "box.example"}), status({"origin": "https://x.example"})] == [
            403
        ] * 2
        for origin in (APP, "http://localhost:3000"):
            asking = {"origin": origin, "access-control-request-method": "POST"}
            for reply in (
                gateway.http.options(CHAT, headers=asking),
                gateway.http.get("/v1/models", headers={"origin": origin}),
            ):
                assert reply.headers["access-control-allow-origin"] == origin
        origins = ("http://localhost:3000", APP, gateway.url)
        assert [status({"origin": origin}, UNLOAD) for origin in origins] == [403, 200, 200]
    assert "DRAFTGATE_ALLOWED_HOSTS=box.example" in gateway.output()
    assert "note: model.gguf has no speculation" in gateway.output()
    assert re.search(r"off: probe: [\d.]+ tok/s, prefill \d+ tok/s", gateway.output())


@pytest.mark.parametrize(
    ("words", "origins", "said"),
    [
        ([], [], ""),
        (["--cors-origins", f"{APP}/, localhost"], [APP, "localhost"], ""),
        (["--cors-origins", "*"], ["*"], "warning: --cors-origins *"),
        (["--cors-origins", "app.example"], [], "app.example is left out"),
    ],
)
def test_only_the_origins_that_a_user_wrote_are_taken(tmp_path, words, origins, said):
    config, notices = config_from_command(["nowhere", "-m", "a.gguf", *words], {}, tmp_path)
    assert config.cors_origins == origins
    assert said in "".join(notices)


def test_unload_lets_an_answer_finish_and_nothing_loads_until_a_request_asks(tmp_path, draftgate):
    setup = scene(tmp_path, api_keys=["found-in-the-config"])
    with serve(tmp_path, setup.config) as gateway, ThreadPoolExecutor(1) as threads:
        running = threads.submit(gateway.chat, "[fake speed=30]", pin="off", stream=True)
        wait_until(lambda: gateway.metric("requests_in_flight"))
        assert draftgate("unload") == (0, "m is unloaded. The next request loads it again.\n")
        assert (text_of(running.result()), setup.alive()) == (answer(), [])
        gateway.reload()
        assert draftgate("status")[1].count(" stopped") == len(setup.launches()) == 2
        assert gateway.http.get("/health").status_code == 200

        assert text_of(gateway.chat("Hi")) == answer()
        assert draftgate("unload", "other") == (
            2,
            "draftgate: There is no model 'other'. The models are m.\n",
        )
        assert gateway.http.post(UNLOAD, json={"modle": "m"}).status_code == 400
        assert gateway.http.get(UNLOAD).status_code == 405
        assert setup.alive()


def test_two_runs_work_at_once_behind_a_proxy_and_keep_what_each_learned(
    tmp_path, draftgate, monkeypatch
):
    monkeypatch.setenv("DRAFTGATE_STATE_DIR", str(tmp_path / "state"))
    env = {"DRAFTGATE_STATE_DIR": str(tmp_path / "state"), "DRAFTGATE_ALLOW_ANONYMOUS": "true"}
    binary = fake_binary(tmp_path)

    def run(name):
        (tmp_path / name).mkdir(exist_ok=True)
        key = ["--api-key", "none"] * (name == "b")
        command = [binary, "-m", models[name], *key]
        # Two forks would have the same owner's key.
        return gateways.run(tmp_path / name, *command, env=env, key="none", imports_anew=True)

    models = {name: fake_model(tmp_path, f"{name}.gguf") for name in "ab"}
    with run("a") as first:
        assert "a.gguf" in json.loads(draftgate("status", "--json")[1])["models"]
        with run("b") as second:
            code, said = draftgate("status")
            assert (code, first.url in said, second.url in said) == (2, True, True)
            assert (
                draftgate("status", "--url", second.url.replace("127.0.0.1", "localhost"))[0] == 0
            )
            keys = [path.read_text() for path in tmp_path.glob("state/private-*/key")]
            asked = [
                second.http.get("/v1/models", headers={"x-api-key": key, "authorization": ""})
                for key in keys
            ]
            assert sorted(reply.status_code for reply in asked) == [200, 401]  # only its own
            for gateway in (first, second):
                with reverse_proxy(gateway.url) as url:
                    body = request_for(CHAT, "Hi", stream=True)
                    headers = LAN_CLIENT | {"x-api-key": "none"}
                    reply = httpx.post(url + CHAT, json=body, headers=headers, trust_env=False)
                assert text_of(reply) == answer()
            assert re.findall(r"(\S+) is unloaded", draftgate("unload", "b.gguf")[1]) == ["b.gguf"]
            assert first.profiles()["off"]["state"] == "ready"
            assert draftgate("unload")[1].count("is unloaded") == 2
            assert first.profiles()["off"]["state"] == "stopped"
        assert len(list(tmp_path.glob("state/private-*/slots"))) == 1
    for name in "ab":
        with run(name) as gateway:
            assert any(profile["speeds"] for profile in gateway.profiles().values())


@pytest.mark.parametrize("changed", ["profile", "model"])
def test_a_reload_whose_change_fails_to_load_goes_back(tmp_path, changed):
    setup = scene(tmp_path, alone=changed == "model")
    with virtual.serve(tmp_path, setup.config) as gateway:
        gateway.chat("Hi", pin="draft")
        part = setup.model if changed == "model" else setup.model["profiles"]["draft"]
        part["args"] += ["--fake-load-seconds", "0.5", "--fake-fail", "failed to load model"]
        gateway.reload(setup.config)
        assert text_of(gateway.chat("Hi", pin="draft")) == answer()
        assert gateway.profiles()["draft"]["speeds"][0]["requests"] == 2
        wait_until(lambda: "m goes back to how it was" in gateway.output())
        assert "failed" not in {profile["state"] for profile in gateway.profiles().values()}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_gives_a_switch_no_type(draftgate, name):
    code, said = draftgate(name, "--help")
    assert (code, "--help" in said, "bool" in said.lower()) == (0, True, False)
