from textwrap import indent

import pytest

from draftgate.config.fields import read_args
from draftgate.errors import ConfigError
from tests.support.imports import file, imported, profiles_of


def service(text, image="llama.cpp:server"):
    return f"services:\n  owl:\n    image: {image}\n" + indent(file(text), "    ") + "\n"


def test_a_service_becomes_the_same_server_on_the_host():
    config, model, _ = imported(
        service("""
        ports: ["127.0.0.1:7000:8080"]
        volumes:
          - /data/birds:/m:ro
        command: >-
          -m /m/owl.gguf
          -c ${WINDOW:-16384}
          --spec-type draft-mtp
          --host 0.0.0.0 --port 8080
        """)
    )
    assert (str(config.listen), config.allow_anonymous) == ("127.0.0.1:7000", False)
    assert model.args == read_args("-m /data/birds/owl.gguf -c 16384")
    assert profiles_of(model) == {"mtp": "--spec-type draft-mtp", "off": ""}


@pytest.mark.parametrize(
    "text",
    [
        "command: -hf a/b -c 8",
        "command: [-hf, a/b, -c, 8]",
        "command: |\n  -hf a/b \\\n  -c 8",
        "entrypoint: [/app/llama-server, -hf, a/b]\ncommand: -c 8",
        "entrypoint: ''\ncommand: ./llama-server -hf a/b -c 8",
        "entrypoint: [sh, -c]\ncommand: [exec llama-server -hf $$M -c 8]\nenvironment: [M=a/b]",
        "environment: {LLAMA_ARG_HF_REPO: a/b, LLAMA_ARG_CTX_SIZE: 8}",
        "environment: [LLAMA_ARG_HF_REPO=a/b, LLAMA_ARG_CTX_SIZE=4]\ncommand: -c 8",
    ],
)
def test_ways_to_give_the_command(text):
    _, model, _ = imported(service(text))
    assert (model.args.as_dict(), model.env) == (read_args("-hf a/b -c 8").as_dict(), {})


@pytest.mark.parametrize(
    ("text", "listen"),
    [
        ("ports: ['7000:8080']", "0.0.0.0:7000"),
        ("ports: ['[::1]:7000:8080/tcp']", "[::1]:7000"),
        ("ports: [{target: 8080, published: 7000, host_ip: '::1'}]", "[::1]:7000"),
        ("ports: [{target: 8080, published: 7000}]", "0.0.0.0:7000"),
        ("ports: ['7000:22']", "127.0.0.1:8080"),
        ("expose: [8080]", "127.0.0.1:8080"),
        ("network_mode: host", "0.0.0.0:8080"),
    ],
)
def test_it_listens_where_the_port_was_published(text, listen):
    assert str(imported(service(f"command: -hf a/b\n{text}"))[0].listen) == listen


def test_variables_and_paths_start_at_the_files_folder(tmp_path):
    (tmp_path / "stack").mkdir()
    (tmp_path / "stack/.env").write_text("FILE=owl.gguf\nN=1\n")
    (tmp_path / "stack/own.env").write_text("LLAMA_API_KEY='k$1'\nLLAMA_ARG_THREADS=${N}\nA=file\n")
    text = service("""
        env_file: [{path: own.env}]
        environment: {A: written}
        volumes: [{type: bind, source: ./w, target: /m}]
        deploy: {resources: {reservations: {devices: [{device_ids: ["2"]}]}}}
        command: -m /m/${FILE}
        """)
    config, model, _ = imported({"stack/compose.yaml": text}, {"N": "6"}, tmp_path)
    assert (config.api_keys, model.args) == (["k$1"], read_args("--threads 6 -m stack/w/owl.gguf"))
    assert model.env == {"A": "written", "CUDA_VISIBLE_DEVICES": "2"}


def test_a_service_takes_after_the_one_that_it_extends():
    config, _, notices = imported(
        file("""
        services:
          base:
            image: llama.cpp:server
            volumes: [/w:/m]
            environment: {LLAMA_API_KEY: k, LLAMA_ARG_CTX_SIZE: 4}
            command: -m /m/owl.gguf
          tit:
            extends: base
            environment: [LLAMA_ARG_CTX_SIZE=8]
            command: -m /m/tit.gguf
          chat: {image: some/web-ui}
        """)
    )
    assert str(config.models["tit.gguf"].args) == "--ctx-size 8 -m /w/tit.gguf"
    assert config.api_keys == ["k"] and "only some commands have a key" not in notices
    assert "no llama-server command shows: chat" in notices
    with pytest.raises(ConfigError, match=r"owl\.extends: expected another service"):
        imported(service("extends: owl"))


@pytest.mark.parametrize(
    ("text", "image", "cause"),
    [
        ("env_file: absent.env", "llama.cpp:server", "absent.env cannot be read"),
        ("extends: {file: a.yaml, service: b}", "llama.cpp:server", "`extends` is not followed"),
        ("environment: ['LLAMA_API_KEY=${K:-}']", "llama.cpp:server", "looks like a key"),
        ("", "my/llama", "entrypoint cannot be seen"),
    ],
)
def test_it_stays_closed_where_a_key_may_be_hidden(text, image, cause):
    text = f"ports: ['7000:8080']\ncommand: -hf a/b --host 0.0.0.0\n{text}"
    config, _, notices = imported(service(text, image))
    assert str(config.listen) == "127.0.0.1:7000" and cause in notices


def test_a_mounted_cache_is_the_hosts_folder():
    start = "docker run -p 127.0.0.1:7000:8080 -e LLAMA_CACHE=/c"
    _, model, _ = imported(f"{start} -v /data/hf:/c llama.cpp:server -hf a/b")
    assert model.env == {"LLAMA_CACHE": "/data/hf"}
    _, model, notices = imported(f"{start} llama.cpp:server -hf a/b")
    assert not model.env and "warning: LLAMA_CACHE is left out" in notices


@pytest.mark.parametrize(
    ("rest", "binary"),
    [
        ("--entrypoint /fork/llama-server cuda", "/srv/bin/llama-server"),
        ("-w /fork cuda ./llama-server", "/srv/bin/llama-server"),
        ("-e PATH=/fork:/bin --entrypoint llama-server cuda", "/srv/bin/llama-server"),
        ("--entrypoint /fork/llama cuda serve", "/srv/bin/llama serve"),
        ("-v /srv/mine:/app/llama-server llama.cpp:server", "/srv/mine"),
        ("--entrypoint /app/llama-server llama.cpp:server", "llama-server"),
        ("llama.cpp:server", "llama-server"),
    ],
)
def test_a_mounted_binary_is_the_hosts(rest, binary):
    assert imported(f"docker run -v /srv/bin:/fork {rest} -hf a/b")[0].llama_server == binary


def test_a_services_mounted_binary_keeps_its_libraries():
    text = """
        entrypoint: ["/fork/llama-server"]
        command: -hf a/b
        environment: [LD_LIBRARY_PATH=/fork/lib:/usr/lib]
        volumes: [/srv/bin:/fork]
        """
    config, model, _ = imported(service(text, "cuda"))
    assert config.llama_server == "/srv/bin/llama-server"
    assert model.env == {"LD_LIBRARY_PATH": "/srv/bin/lib"}


def test_a_variable_that_is_only_handed_on():
    text = service("command: -hf a/b\nenvironment: [HF_TOKEN, LLAMA_ARG_THREADS]")
    _, model, notices = imported(text, {"LLAMA_ARG_THREADS": "2"})
    assert (str(model.args), model.env) == ("--threads 2 -hf a/b", {})
    assert "HF_TOKEN has no value here, and is left out" in notices
    with pytest.raises(ConfigError, match="--api-key holds a variable"):
        imported(text.replace("HF_TOKEN", "LLAMA_API_KEY"))
