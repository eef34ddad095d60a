"""Start the `draftgate` command from a process that has imported the gateway already.

Imports take most of a gateway's start, and the tests start hundreds. What a module makes when it
is imported, such as the owner's key, is the same in all of them.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded", __name__])


class Forked:
    """As much of a subprocess.Popen as the tests use. Its command line is not draftgate's."""

    def __init__(self, args, folder, env, output, errors=None):
        self._process = _CONTEXT.Process(
            target=_main, args=(args, folder, env, output, errors or output), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("draftgate", timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def finished(folder, *args):
    """The exit status, the standard output and the standard error of a command."""
    with tempfile.TemporaryDirectory() as streams:
        paths = Path(streams, "output"), Path(streams, "errors")
        process = Forked(list(map(str, args)), folder, dict(os.environ), *paths)
        try:
            return process.wait(), *(path.read_text(encoding="utf-8") for path in paths)
        finally:
            process.kill()  # or it would outlive a test that timed out


def _main(args, folder, env, *streams):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate(streams, start=1):
        with path.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    from draftgate.cli.main import main

    main(args)
