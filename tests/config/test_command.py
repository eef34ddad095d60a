import shlex

import pytest

from draftgate.config.command import config_from_command
from draftgate.config.fields import read_args
from draftgate.errors import ConfigError
from tests.support.fake_llama import fake_binary


@pytest.fixture
def run(tmp_path):
    def run(command, **environ):
        config, notices = config_from_command(shlex.split(command), environ, tmp_path)
        return config, *config.models.values(), "\n".join(notices)

    return run


def test_address_alias_and_keys_come_from_flags(run, tmp_path):
    (tmp_path / "keys").write_bytes("k3\r\n\r\n".encode("utf-16"))
    config, model, notices = run(
        "./llama-server -m a.gguf -md b.gguf -ngld 9 -c 8 --host 0.0.0.0 --port=8000 "
        "-a 'My Model,gpt@q4' --api-key k1,k2 --api-key-file keys"
    )
    assert (str(config.listen), config.api_keys) == ("0.0.0.0:8000", ["k1", "k2", "k3"])
    assert (config.llama_server, config.base_dir) == ("./llama-server", tmp_path)
    assert (list(config.models), model.aliases) == (["My Model"], ["gpt@q4"])
    assert model.args == read_args("-m a.gguf -c 8")
    assert [(name, str(p.args)) for name, p in model.profiles.items()] == [
        ("draft", "-md b.gguf -ngld 9"),
        ("off", ""),
    ]
    assert not notices and not config.allow_anonymous


def test_variables_are_honoured_and_flags_beat_them(run):
    config, model, _ = run(
        "env CUDA_VISIBLE_DEVICES=1 llama-server -c 8 --port 1",
        LLAMA_ARG_MODEL="a.gguf",
        LLAMA_ARG_ALIAS="named",
        LLAMA_ARG_HOST="::1",
        LLAMA_ARG_PORT="2",
        LLAMA_API_KEY="k",
        LLAMA_ARG_CTX_SIZE="4",
        LLAMA_ARG_N_PARALLEL="3",
        LLAMA_ARG_NO_MMAP="1",
        LLAMA_ARG_KV_UNIFIED="false",
        LLAMA_ARG_MLOCK="0",
        LLAMA_ARG_JINJA="1",
        LLAMA_ARG_MODEL_DRAFT="b.gguf",
        LLAMA_ARG_DRAFT_MAX="5",
        LLAMA_ARG_SPEC_FUTURE="x",
        HOME="/elsewhere",
    )
    assert (str(config.listen), config.api_keys, *config.models) == ("[::1]:1", ["k"], "named")
    assert model.args.as_dict() == read_args("-m a.gguf -np 3 --no-mmap -no-kvu -c 8").as_dict()
    assert model.env == {"LLAMA_ARG_JINJA": "1", "CUDA_VISIBLE_DEVICES": "1"}
    assert model.profiles["draft"].args == read_args("--model-draft b.gguf --draft-max 5")
    assert model.profiles["draft"].env == {"LLAMA_ARG_SPEC_FUTURE": "x"}


def test_a_command_with_no_speculation_gets_an_ngram_profile_to_try(run):
    config, model, notices = run("llama-server -hf org/Repo-GGUF:Q4_K_M --spec-type none")
    assert (str(config.listen), *config.models) == ("127.0.0.1:8080", "org/Repo-GGUF:Q4_K_M")
    assert list(model.profiles) == ["off", "ngram"]
    assert model.profiles["ngram"].args == read_args("--spec-type ngram-simple")
    assert "profile to try" in notices
    assert list(run("llama-server -m e.gguf --embedding")[1].profiles) == ["off"]


def test_an_open_command_stays_open_with_a_warning(run):
    command = "llama-server -m a -md b --host 0.0.0.0 --port 8080"
    config, _, notices = run(command)
    assert config.allow_anonymous and "DRAFTGATE_API_KEYS" in notices
    config, _, notices = run(command, DRAFTGATE_API_KEYS="k")
    assert (config.allow_anonymous, config.api_keys, notices) == (False, ["k"], "")
    with pytest.raises(ConfigError, match="open to the network"):
        run(command, DRAFTGATE_ALLOW_ANONYMOUS="false")


def test_the_gateways_own_variables_apply(run, tmp_path):
    (tmp_path / ".env").write_text("DRAFTGATE_STATE_DIR=s\nDRAFTGATE_API_KEYS=k2")
    config, *_ = run("llama-server -m a --api-key k1", DRAFTGATE_LISTEN="9", LLAMA_ARG_PORT="1")
    assert (config.state_dir, config.listen.port) == (tmp_path / "s", 9)
    assert config.api_keys == ["k1", "k2"]


@pytest.mark.parametrize("command", ["-- -m a.gguf", "'llama-server -m a.gguf'"])
def test_other_ways_to_give_the_command(run, command):
    config, model, _ = run(command)
    assert (config.llama_server, model.args) == ("llama-server", read_args("-m a.gguf"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "give a llama-server command"),
        ("llama-server", "names no model"),
        ("llama-server a.gguf", "expected a flag such as -m"),
        ("llama-server -m a --ssl-cert-file c", "--ssl-cert-file cannot be honoured.*TLS proxy"),
        ("LLAMA_ARG_SSL_KEY_FILE=k llama-server -m a", "set by a LLAMA_. variable, cannot"),
        ("llama-server -m a --api-prefix /x", "--api-prefix cannot"),
        ("llama-server --models-dir d", "--models-dir cannot"),
        ("llama-server -m a --host /run/l.sock", "UNIX socket"),
        ("llama-server -m a --port http", "--port: expected a port"),
        ("llama-server -m a --api-key", "--api-key takes one value"),
        ("llama-server -m a --api-key-file absent", "absent does not exist"),
        ("taskset -c 0 llama-server -m a", "put taskset and its options before draftgate"),
        ("docker run image -m a", "draftgate import"),
    ],
)
def test_what_cannot_be_honoured_is_refused(run, command, message):
    with pytest.raises(ConfigError, match=message):
        run(command)


def test_a_router_command_gives_a_model_for_each_section(tmp_path):
    (tmp_path / "p.ini").write_text("[a]\nmodel = a.gguf\ntemp = 0\n[b]\nmodel = a.gguf\n")
    environ = {"LLAMA_ARG_MODELS_PRESET": "p.ini", "LLAMA_API_KEY": "k"}
    config, _ = config_from_command(["llama-server", "--port", "9", "-t", "2"], environ, tmp_path)
    assert (config.listen.port, config.api_keys) == (9, ["k"])
    assert {name: (str(model.args), model.env) for name, model in config.models.items()} == {
        "a": ("--model a.gguf --temp 0 -t 2", {}),
        "b": ("--model a.gguf -t 2", {}),
    }


def test_search_is_on_unless_a_variable_turns_it_off(run):
    assert run("llama-server -m a")[1].search
    assert not run("llama-server -m a", DRAFTGATE_SEARCH="false")[1].search


def test_config_ini_is_unquoted_and_what_the_server_would_skip_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text('[*]\njinja = "true"\nHOST = 0.0.0.0\n')
    config, model, notices = run(f"'{fake_binary(tmp_path, era='current')}' -m a")
    assert str(model.args) == "--jinja -m a" and config.listen.is_loopback
    assert f"HOST in {tmp_path}/llama.cpp/config.ini is skipped" in notices
