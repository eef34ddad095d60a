"""Child processes that cannot outlive the gateway."""

import asyncio
import ctypes
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from draftgate.engine.process import reaper
from draftgate.engine.process.child_log import ChildLog

STOP_GRACE = 5.0  # a stalled llama-server ignores SIGTERM
_PR_SET_PDEATHSIG = 1
_SIGKILL = 9


def _apart() -> dict[str, Any]:
    """Keep Ctrl-C at the terminal from reaching a child while the gateway still drains."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def _dying_with_us() -> dict[str, Any]:
    if sys.platform != "linux":
        return {}
    return {"preexec_fn": partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, _SIGKILL)}


class Reaper:
    """The gateway's end of `reaper.py`. Starting and closing it block."""

    def __init__(self, folder: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            **_apart(),
        )
        if sys.platform != "win32":
            self._process.wait()

    def tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            self._process.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        self._process.communicate()


class Child:
    def __init__(self, process: asyncio.subprocess.Process, guard: Reaper, log: ChildLog) -> None:
        self.pid = process.pid
        self.log = log
        self._process = process
        self._guard = guard
        guard.tell(f"+{self.pid}")
        self.ended = asyncio.create_task(self._watch())

    @classmethod
    async def spawn(
        cls, argv: Sequence[str], env: Mapping[str, str], cwd: Path, guard: Reaper, log: ChildLog
    ) -> "Child":
        spawning = asyncio.create_task(cls._spawn(argv, env, cwd, guard, log))
        try:
            return await asyncio.shield(spawning)
        except asyncio.CancelledError:
            with suppress(OSError, ValueError):  # the process may exist already
                await (await spawning).stop(grace=0)
            raise

    @classmethod
    async def _spawn(
        cls, argv: Sequence[str], env: Mapping[str, str], cwd: Path, guard: Reaper, log: ChildLog
    ) -> "Child":
        process = await asyncio.create_subprocess_exec(
            argv[0],
            *argv[1:],
            env=dict(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **_apart(),
            **_dying_with_us(),
        )
        return cls(process, guard, log)

    @property
    def was_signalled(self) -> bool:
        """Ended from outside, by a person or the system, and not by a fault of its own."""
        return self._process.returncode in (-_SIGKILL, -signal.SIGTERM, -signal.SIGINT)

    @property
    def crashed(self) -> bool:
        return bool(self._process.returncode) and not self.was_signalled

    def describe_end(self) -> str:
        code = self._process.returncode or 0
        how = f"exited with code {code}"
        with suppress(ValueError):
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else how
        cause = None if self.was_signalled else self.log.cause()
        return f"{cause} (llama-server {how})" if cause else f"llama-server {how}"

    async def stop(self, grace: float = STOP_GRACE) -> None:
        if grace and not self.ended.done():
            reaper.kill(self.pid, gently=True)
            await asyncio.wait([self.ended], timeout=grace)
        if not self.ended.done():
            reaper.kill(self.pid)
            # One stuck in a driver call ends when that returns; the pool cannot wait for ever.
            await asyncio.wait([self.ended], timeout=30)

    async def _watch(self) -> None:
        reading = asyncio.create_task(self._read())
        await self._process.wait()
        if sys.platform != "win32":
            reaper.kill(self.pid)
        self._guard.tell(f"-{self.pid}")
        await asyncio.wait([reading], timeout=1)
        reading.cancel()
        if self.crashed:
            self.log.note_crash()

    async def _read(self) -> None:
        assert self._process.stdout
        while output := await self._process.stdout.read(2**16):
            self.log.feed(output)
            if self.log.file:
                await self.log.file.write(output)
        if self.log.file:
            await self.log.file.write(b"")
