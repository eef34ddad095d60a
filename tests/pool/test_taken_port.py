"""Two gateways that start at once can choose the same port for their backends."""

import pytest

from draftgate.config.load import validate
from draftgate.engine.client.server import LoadError
from draftgate.engine.process import starting
from draftgate.pool.backends.workspace import Workspace
from tests.support import real
from tests.support.fake_llama import fake_server
from tests.support.gateway import wait_until
from tests.support.scenes import scene


@pytest.fixture(params=["ready", "loading"])
def taken_port(request):
    loading = request.param == "loading"
    flags = ["--fake-load-seconds", "600"] if loading else []
    with fake_server(*flags, env={"LLAMA_API_KEY": "theirs"}, wait=not loading) as other:
        wait_until(lambda: "loading model" in other.output())
        yield int(other.url.rpartition(":")[2])


@pytest.mark.real
async def test_a_backend_whose_port_is_taken_starts_on_another(tmp_path, monkeypatch, taken_port):
    ports = [taken_port, real.free_port()]
    monkeypatch.setattr(starting, "_free_port", iter(ports).__next__)
    args = ["-m", str(real.tiny_model("window")), "-t", "1", "-c", "256"]
    config = {
        "llama_server": str(real.llama_server()),
        "state_dir": tmp_path,
        "models": {"m": {"args": args, "profiles": {"off": {}}}},
    }
    async with Workspace.open(validate(config), "test") as workspace:
        server = await workspace.start(workspace.plans["m"]["off"])
        assert server.upstream.url == f"http://127.0.0.1:{ports[1]}"
        assert server.facts.weights.endswith("window.gguf")


async def test_a_second_taken_port_is_named_as_the_cause(tmp_path, monkeypatch, taken_port):
    monkeypatch.setattr(starting, "_free_port", lambda: taken_port)
    setup = scene(tmp_path, state_dir=tmp_path / "state")
    async with Workspace.open(validate(setup.config), "test") as workspace:
        with pytest.raises(LoadError, match=f"another program took its port, {taken_port}"):
            await workspace.start(workspace.plans["m"]["off"])


async def test_another_failure_is_not_tried_again_at_once(tmp_path):
    setup = scene(tmp_path, "--fake-fail", "out of memory", state_dir=tmp_path / "state")
    async with Workspace.open(validate(setup.config), "test") as workspace:
        with pytest.raises(LoadError, match="out of memory"):
            await workspace.start(workspace.plans["m"]["off"])
    assert len(setup.launches()) == 1
