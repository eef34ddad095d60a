"""Real llama-server builds and real models, fetched into the user's cache on first use.

What cannot be fetched fails the test. TEST_LLAMA_SERVER names a binary to test in place of
conda-forge's builds; a test of what another dialect does is then skipped.
"""

import itertools
import os
import random
import socket
import subprocess
import tempfile
import time
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx
from rich.console import Console

from draftgate.demo.cache import building, cache_folder
from draftgate.engine import dialects
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.translation import translate
from draftgate.engine.process.binary import Program, inspect_binary

CACHE = cache_folder()  # resolved before any test redirects the user's folders
START_TIMEOUT = 120
GIVEN = os.environ.get("TEST_LLAMA_SERVER")
WHOLE_VOCABULARY = 49_152
_CONDA_BUILDS = {"new": 9222, "old": 8646}


@cache
def conda_build(build) -> Path:
    from draftgate.demo.binary import install_llama_server

    return install_llama_server(build, CACHE, Console(stderr=True))


def llama_server(era=None) -> Path:
    """The binary under test, or one of ERAS."""
    return Path(GIVEN).absolute() if GIVEN else conda_build(_CONDA_BUILDS[era or "new"])


def era_of(binary):
    """As the fake names it."""
    names = {
        dialects.B8646.name: "old",
        dialects.B9222.name: "new",
        dialects.B10470.name: "current",
        dialects.IK.name: "ik",
    }
    return names[dialects.dialect_of_binary(inspect_binary(Program(binary))).name]


ERAS = [era_of(llama_server())] if GIVEN else list(_CONDA_BUILDS)
ERA = ERAS[0]  # of `llama_server()`


def spelled(flags):
    """Speculative flags as the binary under test takes them."""
    return translate(LlamaArgs(flags.split()), inspect_binary(Program(llama_server())))[0].tokens


def among(*eras):
    """For `parametrize`: those of these eras that there is a binary of."""
    return [era for era in eras if era in ERAS]


@cache
def model(name) -> Path:
    """SmolLM2 Instruct as "135m-q8", "360m-q8" or "360m-f32"."""
    from draftgate.demo.models import MODELS, fetch_model

    return fetch_model(MODELS[name], CACHE, Console(stderr=True))


@cache
def tiny_model(name, vocabulary=8192) -> Path:
    """One of tests/support/tiny_models.py. A larger vocabulary slows its load and each token."""
    from tests.support import tiny_models

    sources = Path(tiny_models.__file__).read_bytes() + tiny_models.TEMPLATE.read_bytes()
    path = CACHE / "tiny" / f"{zlib.crc32(sources):x}" / f"{name}-{vocabulary}" / f"{name}.gguf"
    donor = model("135m-q8")
    with building(path, Console(stderr=True)):
        if not path.exists():
            tiny_models.write(name, donor, path.with_suffix(".partial"), vocabulary)
            path.with_suffix(".partial").rename(path)
    return path


@cache
def _own_ports():
    """Below those that the system hands out, and apart from the other test workers'."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20_000 + worker, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return itertools.cycle(random.SystemRandom().sample(ports, len(ports)))


def free_port():
    """One that no backend or other test takes before its server has started."""
    for port in _own_ports():
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    @property
    def pid(self):
        return self.process.pid

    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until_healthy(self):
        deadline = time.monotonic() + START_TIMEOUT
        with httpx.Client(trust_env=False, verify=False) as client:
            while self.process.poll() is None and time.monotonic() < deadline:
                try:
                    if client.get(f"{self.url}/health").status_code == 200:
                        return
                except httpx.TransportError:
                    pass
                time.sleep(0.02)
        raise RuntimeError(f"the server did not become healthy:\n{self.output()[-4000:]}")


@contextmanager
def launched(command, *, env=None, wait=True):
    """Run anything that takes llama-server's --host and --port, on a free loopback port."""
    port = free_port()
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryDirectory(prefix="llama-") as folder:
        log = Path(folder, "output.log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
                env=inherited | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            server = Server(f"http://127.0.0.1:{port}", process, log)
            if wait:
                server.wait_until_healthy()
            yield server
        finally:
            process.kill()
            process.wait()


def direct_server(*args, era=None, env=None, wait=True):
    """A bare llama-server. It gets one thread unless `args` say otherwise, as two spinning
    threads collapse on a busy machine."""
    threads = () if {"-t", "--threads"} & set(args) else ("-t", "1")
    return launched([llama_server(era), *threads, *args], env=env, wait=wait)
