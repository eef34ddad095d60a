"""A gateway on virtual time: its clock jumps ahead whenever everything waits.

An hour's timeout then costs a test seconds at most, and a busy machine cannot change the outcome.
Take `serve`, `run` and `fake_server` from here, in place of those in tests/support/gateway.py and
fake_llama.py. The gateway and the fake are the same code, as tasks in the test's own process, with
their connections in memory. Inside the block:

- Any httpx.Client, `wait_until`, `is_alive` and `os.kill` of a backend work as usual.
- Use `sleep` for `time.sleep`, `Threads` for a ThreadPoolExecutor, and `clock.now()` for the time.
- Nothing moves between two steps of the test, so a loop that polls has to sleep.
- One gateway runs at a time, and only in a test that is not `async`.

A test of a real signal, socket, limit or binary keeps to real time.
"""

import asyncio
import gc
import itertools
import logging
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from draftgate.config.command import config_from_command
from draftgate.config.load import DEFAULT_PATH, load_config
from draftgate.engine.process import starting
from draftgate.errors import DraftgateError
from draftgate.service import console, server
from tests.support import gateway
from tests.support.fake_llama import fake_binary, launches, received
from tests.support.virtual import network, processes
from tests.support.virtual.loop import Threads, current_loop, in_use, sleep, wait_for

__all__ = ["Threads", "fake_server", "run", "serve", "sleep", "virtual_time"]

_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: "}
_ports = itertools.cycle(range(40_000, 60_000))


@contextmanager
def virtual_time():
    """Gives the loop. Blocks may be nested, and then share it."""
    if loop := current_loop():
        yield loop
        return
    loop = processes.ProcessLoop()
    with pytest.MonkeyPatch.context() as patch, in_use(loop):
        patch.setattr(httpx.HTTPTransport, "handle_request", network.handle_request)
        patch.setattr(subprocess, "run", partial(_run, subprocess.run))
        patch.setattr(starting, "_free_port", _ports.__next__)
        for name in {"kill", "killpg"} & set(dir(os)):
            patch.setattr(os, name, partial(_kill, getattr(os, name)))
        try:
            yield loop
        finally:
            for child in list(processes.alive.values()):
                child.kill()


@contextmanager
def serve(folder, config, env=None, health=200):
    with virtual_time(), gateway.serve(folder, config, env, health, start=_Task) as running:
        yield running


@contextmanager
def run(folder, *command, **settings):
    with virtual_time(), gateway.run(folder, *command, **settings, start=_Task) as running:
        yield running


@contextmanager
def fake_server(*args, era="new", env=None, port=None):
    """A running fake with .url, .pid, .binary, .received(path) and .change(**settings)."""
    with virtual_time(), tempfile.TemporaryDirectory() as folder:
        binary, port = fake_binary(folder, era=era), port or next(_ports)
        command = [binary, *args, "--port", port]
        child = wait_for(asyncio.create_subprocess_exec(*command, env=env or {}))
        url = f"http://127.0.0.1:{port}"
        try:
            gateway.wait_until(lambda: port in current_loop().listeners)
            gateway.wait_until(lambda: httpx.get(f"{url}/health", verify=False).is_success)
            yield SimpleNamespace(
                url=url,
                pid=child.pid,
                binary=binary,
                received=partial(received, binary),
                change=lambda **settings: launches(binary)[0].change(**settings),
            )
        finally:
            if child.returncode is None:
                child.kill()


def _run(real, command, **settings):
    if processes.is_fake(command[0]):
        return processes.run_to_its_end(command, settings.get("env", os.environ))
    return real(command, **settings)


def _kill(real, pid, number):
    (processes.send_signal if pid >= processes.FIRST_PID else real)(pid, number)


class _Task:
    """The `draftgate` command, with as much of a subprocess.Popen as the tests use."""

    def __init__(self, args, folder, env, output):
        self._output = output
        self._task = current_loop().create_task(self._main(args, folder, env))

    async def _main(self, args, folder, env):
        with ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.chdir(folder)
            for name in env.keys() - {"PYTEST_CURRENT_TEST"}:
                patch.setenv(name, env[name])
            patch.setattr(console, "_print", lambda entries: None)
            stack.callback(gc.unfreeze)
            handler = _Output(self._output)
            for logger in map(logging.getLogger, ("draftgate", "asyncio")):
                logger.addHandler(handler)
                stack.callback(logger.removeHandler, handler)
            try:
                await _command(*args)
            except DraftgateError as error:
                handler.write(f"draftgate: {error}")
                return error.exit_code
            except Exception:
                handler.write(traceback.format_exc())
                return 1
            return 0

    def poll(self):
        return self._task.result() if self._task.done() else None

    def wait(self, timeout=None):
        wait_for(asyncio.wait([self._task], timeout=timeout))
        if self.poll() is None:
            raise subprocess.TimeoutExpired("draftgate", timeout)
        return self.poll()

    def send_signal(self, number):
        gateway.wait_until(lambda: self._task.done() or callable(signal.getsignal(signal.SIGTERM)))
        if not self._task.done():
            signal.getsignal(number)(number, sys._getframe())

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self._task.cancel()


def _command(name, *args):
    if name == "run":
        config, _ = config_from_command(list(args), os.environ, Path.cwd())
        return server.serve(config, purpose="run")
    read = partial(load_config, DEFAULT_PATH)
    return server.serve(read(), reread=read)


class _Output(logging.Handler):
    """What the gateway prints, at once. Its own thread would write that on real time."""

    def __init__(self, path):
        super().__init__(logging.INFO)
        self._path = path

    def emit(self, record):
        self.write(_PREFIXES.get(record.levelno, "") + self.format(record))

    def write(self, text):
        with self._path.open("a", errors="backslashreplace") as file:
            print(text, file=file)
        print(text)  # for the report of a test that fails
