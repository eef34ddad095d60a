"""Launch a server, or attach to one, and wait until it answers. Both raise LoadError."""

import asyncio
import logging
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import aiohttp

from draftgate import clock
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.server import LoadError, Server, read_facts
from draftgate.engine.client.upstream import NoSocket, Upstream
from draftgate.engine.process.child import Child, Reaper
from draftgate.engine.process.child_log import ChildLog

log = logging.getLogger(__name__)

_PROGRESS_EVERY = 10.0


class PortTaken(LoadError):
    """Another program got the port between its being chosen and the server's binding it."""


class Starter:
    """`folder` is private to this user, and outlives no gateway."""

    def __init__(self, session: aiohttp.ClientSession, folder: Path, reaper: Reaper) -> None:
        self.slot_folder = folder / "slots"
        self._folder = folder
        self._session = session
        self._reaper = reaper
        self._children: set[Child] = set()

    def make_folders(self) -> None:
        """Blocks."""
        for folder in (self._folder, self.slot_folder, self._folder / "empty"):
            folder.mkdir(mode=0o700, exist_ok=True)

    async def launch(
        self, label: str, launch: Launch, args: LlamaArgs, output: ChildLog, timeout: float
    ) -> Server:
        """However this ends without a server, no process is left."""
        key, began = secrets.token_urlsafe(24), clock.now()
        try:
            port = _free_port()
            args += LlamaArgs(["--host", "127.0.0.1", "--port", str(port)])
            if not launch.dialect.reads_key_variable:
                file = self._folder / f"{port}.key"
                await asyncio.to_thread(file.write_text, key)
                args += LlamaArgs(["--api-key-file", str(file)])
            log.info("%s: starting %s %s", label, launch.program.quoted(), args)
            argv = [*launch.program.argv, *args.tokens]
            env = launch.environment(key, self._folder / "empty")
            child = await Child.spawn(argv, env, launch.cwd, self._reaper, output)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot run {launch.program}: {error}") from None
        self._children.add(child)
        child.ended.add_done_callback(lambda _: self._children.discard(child))
        upstream = Upstream(self._session, f"http://127.0.0.1:{port}", key)
        try:
            await _wait_for_health(label, child, upstream, timeout)
            seconds, facts = clock.now() - began, await read_facts(upstream)
            if facts.dialect.has_native_routes:
                facts.dialect = launch.dialect  # its help tells more
            elif await _status(upstream, "/health") != 200:
                await asyncio.wait([child.ended], timeout=1)
                raise LoadError(child.describe_end(), output, killed=True)
        except BaseException as error:
            await child.stop(grace=0)
            if isinstance(error, LoadError) and await _is_answered(upstream):
                raise PortTaken(f"another program took its port, {port}", output) from None
            raise LoadError(str(error)) if isinstance(error, NoSocket) else error from None
        finally:
            output.end_startup()
        facts.health_path = facts.dialect.liveness_path
        batch = args.integer("-b") or launch.info.default_number("-b")
        return Server(upstream, facts, child, args, seconds, batch)

    async def attach(self, url: str, key: str | None) -> Server:
        """Raises NoSocket too."""
        upstream = Upstream(self._session, url, key)
        path, status = "/health", await _status(upstream, "/health")
        if status is not None and 300 <= status < 500:
            path, status = "/v1/models", await _status(upstream, "/v1/models")
        if status is None or status >= 500:
            how = f"answers {status}" if status else "does not answer"
            raise LoadError(f"{upstream.url} {how}. Start that server, or correct the url")
        facts = await read_facts(upstream)
        facts.health_path = facts.dialect.liveness_path if facts.dialect.has_native_routes else path
        return Server(upstream, facts)

    async def stop_all(self) -> None:
        await asyncio.gather(*(child.stop() for child in list(self._children)))


async def _wait_for_health(label: str, child: Child, upstream: Upstream, timeout: float) -> None:
    began, reported = clock.now(), 0.0
    while True:
        with suppress(NoSocket):
            if await _status(upstream, "/health") == 200:
                return
        waited = clock.now() - began
        await asyncio.wait([child.ended], timeout=min(0.25, 0.02 + waited / 40))
        if child.ended.done():
            raise LoadError(
                child.describe_end(),
                child.log,
                out_of_memory=child.log.out_of_memory,
                killed=child.was_signalled,
            )
        if waited > timeout:
            cause = f"it did not load within {waited:.0f} s. Raise load_timeout if it needs more"
            raise LoadError(cause, child.log)
        if waited - reported >= _PROGRESS_EVERY:
            reported = waited
            log.info("%s: still loading after %.0f s", label, waited)


async def _is_answered(upstream: Upstream) -> bool:
    try:
        return await _status(upstream, "/health") is not None
    except NoSocket:
        return False


async def _status(upstream: Upstream, path: str) -> int | None:
    try:
        return await upstream.status_of(path, timeout=5)
    except TimeoutError:
        return None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
