import os
import runpy
import stat
import subprocess
from pathlib import Path

import pytest

from draftgate.config.command import config_from_command
from draftgate.config.load import load_config
from draftgate.errors import ConfigError
from tests.support import real
from tests.support.fake_llama import fake_model
from tests.support.tools import REPOSITORY

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these run in a Linux container")

prepare = runpy.run_path(str(REPOSITORY / "deploy/docker/entrypoint.py"))["prepare"]
# What the Dockerfile sets, and what Compose passes for variables that .env leaves out.
CONTAINER = {"DRAFTGATE_LISTEN": "0.0.0.0:8080", "LLAMA_ARG_HOST": "127.0.0.1"} | dict.fromkeys(
    ["MODEL", "MODEL_ARGS", "CONFIG_FILE", "DRAFTGATE_API_KEYS"], ""
)
CONFIG = "models: {from-file: {args: -m model.gguf}}\n"


@pytest.fixture
def secrets(tmp_path, monkeypatch):
    for folder in ("models", "secrets"):
        (tmp_path / folder).mkdir()
    fake_model(tmp_path / "models")
    monkeypatch.chdir(tmp_path / "models")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "secrets"


@pytest.fixture
def served(secrets):
    """The config that the gateway ends up with, given these settings in .env."""

    def start(**settings):
        environ = CONTAINER | settings
        verb, *rest = prepare(["serve"], environ, secrets)
        if verb == "run":
            return config_from_command(rest, environ, Path.cwd())[0]
        return load_config(Path(rest[rest.index("--config") + 1]), environ=environ)

    return start


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.real
def test_with_nothing_set_a_small_model_is_served(served):
    [model] = served().models.values()
    assert model.args.value("-m") == str(real.model("135m-q8"))
    assert set(model.profiles) == {"ngram", "off"}


def test_the_first_start_makes_a_key_and_says_where_it_is(served, secrets, capsys):
    [key] = served(MODEL="model.gguf").api_keys
    said = capsys.readouterr().err
    assert len(key) > 30 and key not in said and f"cat {secrets / 'api-key'}" in said
    assert (secrets / "api-key").read_text() == (secrets / "scrape-key").read_text() == f"{key}\n"
    assert (mode(secrets / "api-key"), mode(secrets / "scrape-key")) == (0o600, 0o640)
    assert served(MODEL="model.gguf").api_keys == [key]


@pytest.mark.parametrize(
    "settings",
    [
        {"MODEL": "model.gguf", "DRAFTGATE_API_KEYS": "mine, yours"},
        {"MODEL": "model.gguf", "MODEL_ARGS": "--api-key mine,yours"},
        {"CONFIG_FILE": "keyed.yaml"},
    ],
)
def test_a_users_keys_replace_the_made_one_for_prometheus_and_status(served, secrets, settings):
    Path("keyed.yaml").write_text(f"{CONFIG}api_keys: [mine, yours]")
    served(MODEL="model.gguf")
    assert served(**settings).api_keys == ["mine", "yours"]
    assert (secrets / "scrape-key").read_text() == "mine\n"
    environ = dict(CONTAINER)
    assert prepare(["status", "--json"], environ, secrets) == ["status", "--json"]
    assert load_config(Path("keyed.yaml"), environ=environ).api_keys == ["mine"]


def test_a_config_that_allows_anyone_gets_no_key(served):
    Path("draftgate.yaml").write_text(f"{CONFIG}allow_anonymous: true")
    config = served()
    assert (list(config.models), config.api_keys) == (["from-file"], [])


def test_a_pasted_command_listens_where_the_port_is_published(served):
    pasted = (
        "./llama-server -m model.gguf --host 127.0.0.1 --port 8000 --alias 'My model' -md d.gguf"
    )
    config = served(MODEL_ARGS=pasted)
    assert str(config.listen) == "0.0.0.0:8080"
    assert list(config.models["My model"].profiles) == ["draft", "off"]


def test_attaching_launches_nothing(served):
    config = served(
        ATTACH_URL="http://vllm:8000/v1", ATTACH_MODEL="org/a: b", ATTACH_API_KEY="k", MODEL="x"
    )
    [profile] = config.models["org/a: b"].profiles.values()
    assert (profile.url, profile.model, profile.api_key) == ("http://vllm:8000", "org/a: b", "k")
    assert config.launched() == []


def test_doctor_and_tune_examine_what_is_served_unless_told_otherwise(secrets):
    environ = CONTAINER | {"MODEL": "model.gguf"}
    model = str(Path("model.gguf").absolute())
    asked = prepare(["doctor", "--start"], environ, secrets)
    assert asked == ["doctor", "--start", "llama-server", "-m", model]
    assert prepare(["tune", "--config=a.yaml"], environ, secrets) == ["tune", "--config=a.yaml"]
    assert prepare(["tune", "--url", "box:1"], environ, secrets) == ["tune", "--url", "box:1"]
    assert not list(secrets.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MODEL": "/home/me/model.gguf"}, "MODEL=/home/me/model.gguf.*inside MODELS_DIR"),
        ({"CONFIG_FILE": "missing.yaml"}, "CONFIG_FILE=missing.yaml"),
        ({"CONFIG_FILE": "a.yaml", "MODEL": "model.gguf"}, "Keep one"),
        ({"MODEL_ARGS": "--alias 'open"}, "quote in MODEL_ARGS"),
    ],
)
def test_a_mistake_in_dot_env_is_named(served, settings, message):
    with pytest.raises(ConfigError, match=message):
        served(**settings)


def start_grafana(data, **settings):
    """The environment that Grafana is started with."""
    output = subprocess.check_output(
        ["sh", REPOSITORY / "deploy/grafana/start.sh", "env"],
        env={"PATH": os.environ["PATH"], "GF_PATHS_DATA": str(data)} | settings,
        text=True,
    )
    return dict(line.split("=", 1) for line in output.splitlines() if line.startswith("GF_"))


def test_grafana_never_has_its_default_password(tmp_path):
    password = start_grafana(tmp_path, GF_SECURITY_ADMIN_PASSWORD="")["GF_SECURITY_ADMIN_PASSWORD"]
    assert len(password) >= 24 and mode(tmp_path / "admin-password") == 0o600
    assert start_grafana(tmp_path)["GF_SECURITY_ADMIN_PASSWORD"] == password
    own = start_grafana(tmp_path, GF_SECURITY_ADMIN_PASSWORD="own")
    assert own["GF_SECURITY_ADMIN_PASSWORD"] == "own"


def test_grafana_shows_without_a_login_on_loopback_only(tmp_path):
    assert start_grafana(tmp_path, GRAFANA_BIND="127.0.0.1")["GF_AUTH_ANONYMOUS_ENABLED"] == "true"
    assert "GF_AUTH_ANONYMOUS_ENABLED" not in start_grafana(tmp_path, GRAFANA_BIND="0.0.0.0")
