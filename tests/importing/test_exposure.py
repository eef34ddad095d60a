"""No import drops a key or widens an address, in any format or mix of them."""

import json
import random
import shlex
from dataclasses import dataclass, field

import pytest

from draftgate.errors import ConfigError
from tests.support.imports import imported

LOOPBACK, EVERYWHERE = "127.0.0.1", "0.0.0.0"
HOSTS = [None, LOOPBACK, EVERYWHERE, EVERYWHERE, EVERYWHERE, "192.0.2.7"]
IMAGE = "llama.cpp:server"
IMPORTS = 60


@dataclass
class Server:
    """What really runs. Each writer below spells it in one of its format's ways."""

    name: str
    host: str | None
    key: str | None
    is_key_hidden: bool = False  # in something that no import can read
    words: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


def spell(server, rng, folder, host):
    server.words = ["-m", f"/w/{server.name}.gguf"]
    if host and rng.random() < 0.5:
        server.env["LLAMA_ARG_HOST"] = host
    elif host:
        server.words += ["--host", host]
    if server.key and not server.is_key_hidden:
        (keys := folder / f"{server.name}.keys").write_text(server.key)
        words, env = rng.choice(
            [
                (["--api-key", server.key], {}),
                ([f"--api-key={server.key}"], {}),
                (["--api-key-file", str(keys)], {}),
                ([], {"LLAMA_API_KEY": server.key}),
                ([], {"LLAMA_ARG_API_KEY_FILE": str(keys)}),
            ]
        )
        server.words, server.env = server.words + words, server.env | env


def pairs(server):
    return [f"{name}={value}" for name, value in server.env.items()]


def env_file(server, folder):
    (path := folder / f"{server.name}.env").write_text("\n".join(pairs(server)))
    return path


def bash(server, rng, folder):
    spell(server, rng, folder, server.host)
    words, exports = shlex.join(server.words), "".join(f"export {p}\n" for p in pairs(server))
    if server.is_key_hidden:
        loading = rng.choice([". ./keys\n", "export $(cat keys)\n", "with-keys ", "env `cat k` "])
        return f"{exports}{loading}llama-server {words}"
    return rng.choice(
        [
            f"{exports}llama-server {words}",
            f"{' '.join(pairs(server))} nohup llama-server {words} &",
            f'{exports}a=({words})\nllama-server "${{a[@]}}"',
            f'{exports}A="{words}"\nif true; then\n  llama-server $A\nfi',
            f"{exports}sh -c 'llama serve {words}'",
        ]
    )


def windows(server, rng, folder):
    spell(server, rng, folder, server.host)
    start, line, mark, load = rng.choice(
        [("@echo off", 'set "{}={}"', "^", "call k.bat"), ("", '$env:{} = "{}"', "`", r". .\k.ps1")]
    )
    lines = [start, *(line.format(*pair) for pair in server.env.items())]
    command = f"llama-server.exe {mark}\n {' '.join(server.words)}"
    return "\n".join([*lines, *[load] * server.is_key_hidden, command])


def systemd(server, rng, folder):
    spell(server, rng, folder, server.host)
    lines = rng.choice(
        [
            [f'Environment="{pair}"' for pair in pairs(server)],
            [f"Environment={' '.join(pairs(server))}"],
            [f"EnvironmentFile={env_file(server, folder)}"],
        ]
    )
    lines += [f"EnvironmentFile=-{folder}/absent"] * server.is_key_hidden
    lines.append("ExecStart=/bin/llama-server \\\n " + " ".join(server.words))
    return "\n".join(["[Service]", *rng.sample(lines, len(lines))])


def compose(server, rng, folder):
    spell(server, rng, folder, EVERYWHERE)
    service = {
        "image": IMAGE,
        "command": rng.choice([server.words, shlex.join(server.words)]),
        "volumes": [f"{folder}:{folder}"],
        "env_file": ["absent"] * server.is_key_hidden,
    }
    if rng.random() < 0.5:
        service["env_file"].append(str(env_file(server, folder)))
    else:
        service["environment"] = rng.choice([server.env, pairs(server)])
    if server.host:
        long = {"host_ip": server.host, "published": 7000, "target": 8080}
        service["ports"] = [rng.choice([long, f"{server.host}:7000:8080"])]
    return json.dumps({"services": {server.name: service}}, indent=1)


def docker(server, rng, folder):
    spell(server, rng, folder, EVERYWHERE)
    options = rng.choice(
        [[f"-e {pair}" for pair in pairs(server)], [f"--env-file {env_file(server, folder)}"]]
    )
    options += ["--env-file absent"] * server.is_key_hidden
    options += [f"-p {server.host}:7000:8080"] * bool(server.host)
    return f"docker run -v {folder}:{folder} {' '.join(options)} {IMAGE} {shlex.join(server.words)}"


def router(server, rng, folder):
    spell(server, rng, folder, server.host)
    (preset := folder / f"{server.name}.ini").write_text(
        f"[*]\nhost = {EVERYWHERE}\n[{server.name}]\nmodel = {server.words[1]}\n"
    )
    words = [*pairs(server), "llama-server", "--models-preset", str(preset), *server.words[2:]]
    return shlex.join(words) + " $KEY_FLAGS" * server.is_key_hidden


def llama_swap(server, rng, _):
    server.host = None  # its config does not tell, whatever a backend listens on
    keys = ["${env.UNSET}" if server.is_key_hidden else server.key] * bool(server.key)
    command = f"llama-server -m {server.name}.gguf --host {rng.choice(HOSTS[1:])} --port ${{PORT}}"
    return json.dumps({"apiKeys": keys, "models": {server.name: {"cmd": command}}}, indent=1)


WRITERS = [bash, windows, systemd, compose, docker, router, llama_swap]


@pytest.mark.parametrize("first", WRITERS, ids=lambda writer: writer.__name__)
def test_no_import_drops_a_key_or_widens_an_address(first, tmp_path):
    rng, left_open = random.Random(first.__name__), 0
    for _ in range(IMPORTS):
        texts, servers = {}, []
        for number, write in enumerate([first, *rng.choices(WRITERS, k=rng.choice([0, 0, 1, 2]))]):
            key = rng.choice([None, "sk-a", "sk-a", "007"])
            servers.append(Server(f"m{number}", rng.choice(HOSTS), key))
            servers[-1].is_key_hidden = bool(key) and rng.random() < 0.25
            texts[f"text-{number}"] = write(servers[-1], rng, tmp_path)
        is_hidden = any(server.is_key_hidden for server in servers)
        try:
            config, _, notices = imported(texts, cwd=tmp_path)
        except ConfigError:
            assert is_hidden, texts
            continue
        keys = {server.key for server in servers if server.key and not server.is_key_hidden}
        assert (set(config.api_keys), len(config.models)) == (keys, len(servers)), texts
        assert not any(key in notices for key in keys), texts
        assert "warning: " in notices or not is_hidden, texts
        if not config.listen.is_loopback:
            left_open += 1
            assert all(server.host in (EVERYWHERE, config.listen.host) for server in servers), texts
            assert not is_hidden and len(keys) <= 1, texts
        assert not (config.allow_anonymous and (keys or config.listen.is_loopback)), texts
    assert left_open or first is llama_swap, "closing every import would pass too"
