from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import gateway, real
from tests.support.fake_llama import fake_binary, fake_model
from tests.support.virtual import gateway as virtual


@pytest.fixture(scope="package")
def real_args():
    """With no prompt cache, the same request gives the same numbers on any process."""
    template = Path(__file__).with_name("thinking_tools.jinja")
    uncached = "-c 512 --jinja -cram 0" if real.ERA == "ik" else "-c 1024 -np 2 --no-cache-prompt"
    return [
        *("-m", str(real.model("135m-q8")), "-t", "1", *uncached.split()),
        *("--temp", "0", "--chat-template-file", str(template)),
        *("--reasoning-budget", "3"),
    ]


@pytest.fixture(scope="package")
def real_gateway(tmp_path_factory, real_args):
    """`smol` has two profiles, so that its whole replies are rebuilt from streams."""
    embedder = ["-m", str(real.model("135m-q8")), "-t", "1", "-c", "256", "--embeddings"]
    models = {
        "smol": {
            "args": real_args,
            "aliases": ["default"],
            "profiles": {"ngram": {"args": "--spec-type ngram-simple"}},
        },
        "embedder": {"args": [*embedder, "--pooling", "mean"]},
    }
    config = {"llama_server": str(real.llama_server()), "models": models, "probe": False}
    with gateway.serve(tmp_path_factory.mktemp("real"), config) as server:
        yield server


@pytest.fixture(scope="module")
def on_fake(tmp_path_factory):
    """Starts a gateway that lasts for the module: one model with two profiles, on the fake."""
    yield from _starter(tmp_path_factory, gateway.serve)


@pytest.fixture
def on_virtual_time(tmp_path_factory):
    """As `on_fake`, for one test."""
    yield from _starter(tmp_path_factory, virtual.serve)


def _starter(tmp_path_factory, serve):
    with ExitStack() as stack:

        def start(*flags, args="", **settings):
            folder = tmp_path_factory.mktemp("fake")
            binary = fake_binary(folder, *flags)
            profiles = {"ngram": {"args": "--spec-type ngram-simple"}}
            model = {"args": ["-m", str(fake_model(folder)), *args.split()], "profiles": profiles}
            config = {"llama_server": str(binary), "models": {"m": model}, "probe": False}
            server = stack.enter_context(serve(folder, config | settings))
            server.binary, server.config = binary, config | settings
            return server

        yield start
