"""The fake llama-server as tasks on the loop, which the gateway takes for a process."""

import asyncio
import itertools
import signal
import subprocess
from contextvars import copy_context
from pathlib import Path

from tests.support.fake_llama_server import main, process
from tests.support.virtual.network import NetworkLoop

FIRST_PID = 2**30  # no system hands out one as high
START_SECONDS = 0.05  # until a new process listens

alive = {}  # by pid
_pids = itertools.count(FIRST_PID)


class ProcessLoop(NetworkLoop):
    def __init__(self):
        super().__init__()
        self.most_alive = 0  # processes at one time

    def create_task(self, coroutine, **settings):
        task = super().create_task(coroutine, **settings)
        if owner := process.current.get(None):
            owner.tasks.add(task)
            task.add_done_callback(owner.tasks.discard)
        return task

    async def subprocess_exec(self, protocol_factory, program, *args, env, **_):
        assert is_fake(program), f"only a fake_binary() runs on virtual time, and not {program}"
        child = _Child(self, protocol_factory(), args, env)
        alive[child.pid] = child
        self.most_alive = max(self.most_alive, len(alive))
        child.start(Path(program).parent)
        return child, child.get_protocol()


def is_fake(program):
    return Path(program).with_name("flags.json").exists()


def send_signal(pid, number):
    if pid not in alive:
        raise ProcessLookupError(pid)
    alive[pid].send_signal(number)


def run_to_its_end(command, env):
    """For a command that prints and exits, such as --help."""
    own, context, status = _Process(command[1:], env), copy_context(), 0
    context.run(process.current.set, own)
    try:
        assert not context.run(main.read_command, Path(command[0]).parent), "it would serve"
    except SystemExit as end:
        status = own.status_after(end)
    return subprocess.CompletedProcess(command, status, bytes(own.output))


class _Process:
    """In place of the fake's OwnProcess."""

    def __init__(self, args, env):
        self.pid, self.args, self.env = next(_pids), list(map(str, args)), env
        self.output = bytearray()

    def log(self, text):
        self.output += f"{text}\n".encode()

    def print(self, text):
        self.log(text)

    def status_after(self, end):
        if isinstance(end.code, str):
            self.log(end.code)
        return int(bool(end.code))


class _Child(_Process, asyncio.SubprocessTransport):
    """It is its own pipe too."""

    def __init__(self, loop, protocol, args, env):
        super().__init__(args, env)
        self.tasks = set()
        self._loop, self._protocol = loop, protocol
        self._parent = copy_context()
        self._ended = loop.create_future()
        self._ignores_sigterm = False

    def start(self, folder):
        async def serve():
            await asyncio.sleep(START_SECONDS)
            try:
                await main.serve(main.read_command(folder), folder)
            except SystemExit as end:
                self._end(self.status_after(end))

        self._protocol.connection_made(self)
        own = copy_context()
        own.run(process.current.set, self)
        own.run(self._loop.create_task, serve())

    def _end(self, status):
        if not self.is_alive:
            return
        del alive[self.pid]
        self._ended.set_result(status)
        for listener in list(self._loop.listeners.values()):
            if listener.context.get(process.current) is self:
                listener.close()
                for connection in list(listener.connections):
                    connection.close()
        for task in self.tasks:
            task.cancel()
        self._tell(self._protocol.pipe_connection_lost, 1, None)
        self._tell(self._protocol.process_exited)

    def _tell(self, callback, *args):
        self._loop.call_soon(callback, *args, context=self._parent)

    # As the fake sees it.

    @property
    def is_alive(self):
        return not self._ended.done()

    def log(self, text):
        if self.is_alive:
            self._tell(self._protocol.pipe_data_received, 1, f"{text}\n".encode())

    def set_signals(self, *, ignores_sigterm):
        self._ignores_sigterm = ignores_sigterm

    def abort(self, line):
        self.log(line)
        self._end(134)
        raise asyncio.CancelledError

    # As asyncio sees it.

    def send_signal(self, number):
        assert signal.Signals(number).name in ("SIGKILL", "SIGTERM", "SIGINT"), "needs a real one"
        if not (number == signal.SIGTERM and self._ignores_sigterm):
            self._end(-number)

    def kill(self):
        self._end(-9)

    def get_protocol(self):
        return self._protocol

    def get_pid(self):
        return self.pid

    def get_returncode(self):
        return None if self.is_alive else self._ended.result()

    def get_pipe_transport(self, descriptor):
        return self if descriptor == 1 else None

    async def _wait(self):
        return await asyncio.shield(self._ended)

    def close(self):
        pass

    pause_reading = resume_reading = close
