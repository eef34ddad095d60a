import json
import re
import subprocess
from pathlib import Path

import pytest

from draftgate.config.environment import KEYS
from draftgate.config.schema import Config
from draftgate.config.values import parse_seconds
from tests.support.tools import REPOSITORY, tool

ATTACH = "ATTACH_NETWORK=theirs\nATTACH_URL=http://vllm:8000\nATTACH_MODEL=glimmer\n"
VARIANTS = {
    "gpu": ([], ""),
    "cpu": (["compose.cpu.yaml"], ""),
    "attach": (["compose.attach.yaml"], ATTACH),
}
EXAMPLE = (REPOSITORY / ".env.example").read_text(encoding="utf-8")


@pytest.fixture
def compose(tmp_path):
    def config(overrides=(), dot_env="", check=True):
        (tmp_path / ".env").write_text(dot_env, encoding="utf-8")
        files = [f"--file={name}" for name in ("compose.yaml", *overrides)]
        result = subprocess.run(
            [
                tool("docker-compose"),
                f"--env-file={tmp_path / '.env'}",
                *files,
                "config",
                "--format=json",
            ],
            cwd=REPOSITORY,
            env={"HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        if not check:
            return result
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    return config


def published(project):
    services = project["services"].values()
    return {(port["host_ip"], port["published"]) for s in services for port in s["ports"]}


def mounts(service):
    return {mount["target"]: mount for mount in service["volumes"]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_is_valid_and_on_loopback_and_only_one_takes_the_gpu(compose, variant):
    project = compose(*VARIANTS[variant])
    gateway = project["services"]["draftgate"]
    assert published(project) == {("127.0.0.1", port) for port in ("8080", "9090", "3000")}
    uses_gpu = variant == "gpu"
    assert ("nvidia" in json.dumps(gateway.get("deploy"))) == uses_gpu
    assert ("cuda" in gateway["build"]["args"]["LLAMA_IMAGE"]) == uses_gpu
    assert ("cuda" in gateway["image"]) == uses_gpu


def test_models_are_read_only_and_what_is_learned_is_in_named_volumes(compose):
    services = compose()["services"]
    gateway = mounts(services["draftgate"])
    assert gateway["/models"]["read_only"]
    kept = [
        gateway["/state"],
        gateway["/secrets"],
        mounts(services["prometheus"])["/prometheus"],
        mounts(services["grafana"])["/var/lib/grafana"],
    ]
    assert all(mount["type"] == "volume" and mount["source"] for mount in kept)


def test_stopping_leaves_time_to_drain(compose):
    grace = parse_seconds(compose()["services"]["draftgate"]["stop_grace_period"])
    assert grace >= Config.model_fields["drain_timeout"].default + 15


@pytest.mark.parametrize("name", ["prometheus", "grafana"])
def test_every_file_that_a_service_is_pointed_at_is_mounted(compose, name):
    service = compose()["services"][name]
    [mount] = [mount for mount in service["volumes"] if mount["type"] == "bind"]
    provisioning = [path.read_text() for path in Path(mount["source"]).glob("provisioning/*/*")]
    paths = re.findall(r"/etc/[\w/.]+", " ".join([json.dumps(service), *provisioning]))
    assert len(paths) > 1
    for path in paths:
        assert (Path(mount["source"]) / Path(path).relative_to(mount["target"])).exists()


def test_prometheus_can_read_the_key_that_the_gateway_writes(compose):
    services = compose()["services"]
    shared = [mounts(services[name])["/secrets"]["source"] for name in ("draftgate", "prometheus")]
    assert shared == ["secrets", "secrets"]
    [group] = re.findall(r"^USER \d+:(\d+)", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE)
    assert services["prometheus"]["group_add"] == [group]


def test_ports_can_be_moved_and_opened_but_prometheus_stays_on_loopback(compose):
    settings = "GATEWAY_BIND=0.0.0.0 GATEWAY_PORT=81 GRAFANA_BIND=0.0.0.0 GRAFANA_PORT=82"
    project = compose(dot_env="\r\n".join([*settings.split(), "PROMETHEUS_PORT=83"]))
    assert published(project) == {("0.0.0.0", "81"), ("0.0.0.0", "82"), ("127.0.0.1", "83")}
    assert project["services"]["grafana"]["environment"]["GRAFANA_BIND"] == "0.0.0.0"


def test_only_the_gateway_joins_the_attached_network(compose):
    project = compose(*VARIANTS["attach"])
    network = project["networks"]["attached"]
    assert (network["name"], network["external"]) == ("theirs", True)
    joined = [name for name, s in project["services"].items() if "attached" in s["networks"]]
    assert joined == ["draftgate"]


def test_attaching_names_a_missing_setting(compose):
    result = compose(["compose.attach.yaml"], ATTACH.replace("ATTACH_URL", "#"), check=False)
    assert result.returncode != 0
    assert "ATTACH_URL" in result.stderr and "set it in .env" in result.stderr


def test_the_example_has_every_setting_and_works_when_uncommented(compose):
    files = "".join(path.read_text() for path in REPOSITORY.glob("compose*.yaml"))
    offered = set(re.findall(r"^#(\w+)=", EXAMPLE, re.MULTILINE))
    passed_on = {"DRAFTGATE_IDLE_AFTER", "CUDA_VISIBLE_DEVICES"}
    assert offered == {"COMPOSE_FILE", *passed_on, *re.findall(r"\$\{(\w+):[-?]", files)}
    project = compose(["compose.attach.yaml"], re.sub(r"(?m)^#(?=\w+=)", "", EXAMPLE))
    assert project["services"]["draftgate"]["environment"]["MODEL_ARGS"].endswith("draft-dflash")


def test_the_dockerfile_and_compose_default_to_the_same_base(compose):
    image = compose()["services"]["draftgate"]["build"]["args"]["LLAMA_IMAGE"]
    assert f"ARG LLAMA_IMAGE={image}\n" in (REPOSITORY / "Dockerfile").read_text()


def test_every_setting_in_dot_env_is_passed_on_or_named_as_left_out(compose):
    names = {"CUDA_VISIBLE_DEVICES", *(f"DRAFTGATE_{key.upper()}" for key in KEYS)}
    dot_env = "".join(f"{name}=1\n" for name in names)
    given = compose(dot_env=dot_env)["services"]["draftgate"]["environment"]
    left_out = set(given["LEFT_OUT"].split())
    assert left_out == {"DRAFTGATE_LISTEN", "DRAFTGATE_STATE_DIR", "DRAFTGATE_LLAMA_SERVER"}
    assert {name for name, value in given.items() if value == "1"} == names - left_out
    unset = compose()["services"]["draftgate"]["environment"]
    assert (unset.get("CUDA_VISIBLE_DEVICES"), unset["LEFT_OUT"].split()) == (None, [])
