"""The example configs, the systemd units and the alert rules, each read by what will read it."""

import configparser
import os
import re
import subprocess
import sys

import pytest

from draftgate.config.load import load_config
from draftgate.config.schema import Config
from tests.support.tools import REPOSITORY, tool

DEPLOY = REPOSITORY / "deploy"
UNITS = {"draftgate.service": "--system", "draftgate-run.service": "--user"}


@pytest.mark.parametrize("path", sorted(DEPLOY.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_an_example_config_loads_with_its_commented_keys_too(path, tmp_path):
    uncommented = tmp_path / path.name
    uncommented.write_text(re.sub(r"(?m)^( +)# (?=[a-z_]+: )", r"\1", path.read_text()))
    for file in (path, uncommented):
        config = load_config(file, environ={})
        assert config.notices == []
        profiles = list(config.models["glimmer"].profiles)
        assert (profiles[0], profiles[-1]) == ("dflash", "off")


def test_the_alerts_pass_their_unit_tests_and_each_has_one():
    rules, cases = (DEPLOY / "prometheus" / name for name in ("alerts.yaml", "alerts.test.yaml"))
    subprocess.run([tool("promtool"), "test", "rules", cases], check=True)
    tested = set(re.findall(r"- alertname: (\w+)", cases.read_text()))
    assert tested == set(re.findall(r"- alert: (\w+)", rules.read_text()))


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is for Linux")
@pytest.mark.parametrize("name", UNITS)
def test_systemd_accepts_the_unit(tmp_path, name):
    text = (DEPLOY / "systemd" / name).read_text()
    (tmp_path / name).write_text(re.sub(r"(?<=ExecStart=)\S+", sys.executable, text))
    result = subprocess.run(
        [tool("systemd-analyze"), UNITS[name], "verify", tmp_path / name],
        env={**os.environ, "XDG_RUNTIME_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    # An unknown key or value is only a warning.
    assert result.returncode == 0 and name not in result.stderr, result.stderr


@pytest.mark.parametrize("name", UNITS)
def test_the_unit_lets_the_gateway_drain_before_its_backends_are_signalled(name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "systemd" / name)
    service = unit["Service"]
    assert service["KillMode"] == "mixed"
    assert int(service["TimeoutStopSec"]) >= Config.model_fields["drain_timeout"].default + 15
