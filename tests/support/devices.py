"""Real devices with no GPU: Vulkan on Mesa's software driver, and RPC servers on loopback."""

import re
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import real
from tests.support.gateway import wait_until
from tests.support.tools import IN_CI


def vulkan_variables():
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    if not drivers:
        (pytest.fail if IN_CI else pytest.skip)("needs mesa-vulkan-drivers, as .ci/tools installs")
    return {
        "VK_ICD_FILENAMES": str(drivers[0]),
        "GGML_VK_VISIBLE_DEVICES": "0",
        # Compiling its shaders is most of a first load.
        "GALLIVM_PERF": "nopt",
        "GGML_VK_DISABLE_F16": "1",
        "GGML_VK_DISABLE_FUSION": "1",
        "MESA_SHADER_CACHE_DIR": str(real.CACHE / "shaders"),
    }


class RpcServer:
    def __init__(self):
        self.program = real.GIVEN and real.llama_server().with_name("ggml-rpc-server")
        if not (self.program and self.program.exists()):
            pytest.skip("needs a TEST_LLAMA_SERVER with ggml-rpc-server beside it")
        self.port = real.free_port()
        self.address = f"127.0.0.1:{self.port}"

    def start(self):
        command = [self.program, "--host", "127.0.0.1", "--port", str(self.port), "-t", "1"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        return psutil.Process(self.process.pid).net_connections()


@contextmanager
def rpc_server():
    server = RpcServer()
    server.start()
    try:
        yield server
    finally:
        server.kill()


class Device:
    """`binary` is a real llama-server whose device a test can crowd, or take away."""

    def __init__(self, folder, program, variables=None, peer=None):
        self.peer = peer
        self.args = ["--rpc", peer.address] if peer else []
        self.name = f"rpc:{peer.address}" if peer else "Vulkan0"
        self.binary = folder / "llama-server"
        self._variables = variables or {}
        self._file = folder / "variables.sh"
        self._write()
        self.binary.write_text(f'#!/bin/sh\n. "{self._file}"\nexec "{program}" "$@"\n')
        self.binary.chmod(0o755)
        listing = [self.binary, *self.args, "--list-devices"]
        listed = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
        self._free = int(re.search(r"(?:RPC|Vulkan)0: .* (\d+) MiB free", listed)[1])

    def leave(self, mib, when=""):
        """Both kinds always report the same free memory, so `--fit`'s margin plays the neighbour.

        `when` is a word of the commands that it applies to.
        """
        margin = f"export LLAMA_ARG_FIT_TARGET={self._free - mib}"
        self._write(f'case "$*" in *{when}*) {margin};; esac')

    def take_away(self):
        self.peer.kill() if self.peer else self._write("export VK_ICD_FILENAMES=/dev/null")

    def give_back(self):
        self._write()
        if self.peer and self.peer.process.poll() is not None:
            self.peer.start()

    def _write(self, *lines):
        exports = (f"export {name}={shlex.quote(value)}" for name, value in self._variables.items())
        self._file.with_suffix(".new").write_text("\n".join([*exports, *lines, ""]))
        self._file.with_suffix(".new").replace(self._file)
