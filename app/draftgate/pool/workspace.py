"""What any command needs to launch backends: the state folder's lock, and a way to start one."""

import asyncio
import logging
import os
import re
import secrets
import shlex
import shutil
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from draftgate.config.schema import Config
from draftgate.engine.launch import Launch
from draftgate.engine.llama_args import LlamaArgs
from draftgate.engine.process import Child, Reaper
from draftgate.engine.server import LoadError, Server, read_facts
from draftgate.engine.upstream import Upstream, create_session
from draftgate.memory import Devices, read_devices
from draftgate.pool.plan import Plans, ProfilePlan, make_plans
from draftgate.telemetry.store import Store, locked

log = logging.getLogger(__name__)

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")
_NOT_INHERITED = ("LLAMA_ARG_", "LLAMA_API_KEY", "LLAMA_LOG_", "DRAFTGATE_", "AIP_")
_VERBOSITY = ("-lv", "--verbose", "--log-disable")
_PROGRESS_EVERY = 10.0


class Workspace:
    def __init__(
        self,
        config: Config,
        plans: Plans,
        devices: Devices,
        store: Store,
        client: aiohttp.ClientSession,
        folder: Path,
        reaper: Reaper,
    ) -> None:
        self.config = config
        self.plans = plans
        self.devices = devices
        self.store = store
        self.slot_folder = folder / "slots"
        self._empty_folder = folder / "empty"
        self._client = client
        self._reaper = reaper
        self._children: set[Child] = set()

    @classmethod
    @asynccontextmanager
    async def open(cls, config: Config, purpose: str) -> AsyncIterator["Workspace"]:
        """Lock `state_dir` in the name of the command `purpose`. Children end with the block."""
        devices = await asyncio.to_thread(read_devices)
        plans, notices = await asyncio.to_thread(make_plans, config, devices)
        for notice in notices:
            log.warning("%s", notice)
        async with AsyncExitStack() as stack:
            stack.enter_context(locked(config.state_dir, purpose))
            store = Store(config.state_dir)
            await asyncio.to_thread(store.load)
            folder = await asyncio.to_thread(_prepare_private_folder, config.state_dir)
            reaper = await asyncio.to_thread(Reaper, folder)
            stack.push_async_callback(asyncio.to_thread, reaper.close)
            client = await stack.enter_async_context(create_session())
            workspace = cls(config, plans, devices, store, client, folder, reaper)
            stack.push_async_callback(workspace._stop_children)
            yield workspace

    async def save(self) -> None:
        await asyncio.to_thread(self.store.write, self.store.dump())

    async def start(self, plan: ProfilePlan, defaults: LlamaArgs | None = None) -> Server:
        """Launch or attach, and return once healthy. Raises LoadError.

        `defaults` are `resolved_defaults()` of the model's first load.
        """
        if plan.launch is None:
            return await self._attach(plan)
        if plan.fault:
            raise LoadError(plan.fault)
        args = self._complete(plan.model, plan.launch, defaults or LlamaArgs())
        port, key = _free_port(), secrets.token_urlsafe(24)
        args += LlamaArgs(["--host", "127.0.0.1", "--port", str(port)])
        binary = str(plan.launch.binary)
        log.info("%s: starting %s %s", plan.label, shlex.quote(binary), args)
        began = time.monotonic()
        try:
            env = self._environment(plan.launch, key)
            child = await Child.spawn([binary, *args.tokens], env, plan.launch.cwd, self._reaper)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot run {binary}: {error}") from None
        self._children.add(child)
        child.ended.add_done_callback(lambda _: self._children.discard(child))
        upstream = Upstream(self._client, f"http://127.0.0.1:{port}", key)
        try:
            await self._wait_for_health(plan, child, upstream)
            seconds = time.monotonic() - began
            facts = await read_facts(upstream)
            if not facts.is_llama and await _status(upstream, "/health") != 200:
                await asyncio.wait([child.ended], timeout=1)
                raise LoadError(child.describe_end(), child.log.startup, killed=True)
        except BaseException:
            await child.stop(grace=0)
            raise
        finally:
            child.log.end_startup()
            await asyncio.to_thread(self._keep_load_log, plan, child.log.startup)
        return Server(upstream, facts, child, args, seconds)

    async def _attach(self, plan: ProfilePlan) -> Server:
        assert plan.config.url
        upstream = Upstream(self._client, plan.config.url, plan.config.api_key)
        path, status = "/health", await _status(upstream, "/health")
        if status is not None and 300 <= status < 500:
            path, status = "/v1/models", await _status(upstream, "/v1/models")
        if status is None or status >= 500:
            how = f"answers {status}" if status else "does not answer"
            raise LoadError(f"{upstream.url} {how}. Start that server, or correct the url")
        facts = await read_facts(upstream)
        facts.health_path = path
        facts.slots = plan.config.slots or facts.slots
        return Server(upstream, facts)

    def _complete(self, model: str, launch: Launch, defaults: LlamaArgs) -> LlamaArgs:
        args = launch.args
        for option in defaults.options:
            if launch.info.knows(option.flag):
                args = args.with_default(option.flag, *option.values)
        if launch.info.knows("--alias"):
            args = args.with_default("--alias", model)
        if launch.info.trace_level and not args.has(*_VERBOSITY):
            args += LlamaArgs(["-lv", "4"])  # or the memory lines stay hidden
        if launch.info.knows("--slot-save-path"):
            args += LlamaArgs(["--slot-save-path", f"{self.slot_folder}{os.sep}"])
        return args

    def _environment(self, launch: Launch, key: str) -> dict[str, str]:
        env = {k: v for k, v in os.environ.items() if not k.upper().startswith(_NOT_INHERITED)}
        env["XDG_CONFIG_HOME"] = str(self._empty_folder)
        return {**env, **launch.env, "LLAMA_API_KEY": key}

    async def _wait_for_health(self, plan: ProfilePlan, child: Child, upstream: Upstream) -> None:
        began, reported = time.monotonic(), 0.0
        while await _status(upstream, "/health") != 200:
            waited = time.monotonic() - began
            await asyncio.wait([child.ended], timeout=min(0.25, 0.02 + waited / 40))
            if child.ended.done():
                raise LoadError(
                    child.describe_end(),
                    child.log.startup,
                    out_of_memory=child.log.out_of_memory,
                    killed=child.was_signalled,
                )
            if waited > self.config.load_timeout:
                cause = (
                    f"it did not load within {waited:.0f} s. Raise load_timeout if it needs more"
                )
                raise LoadError(cause, child.log.startup)
            if waited - reported >= _PROGRESS_EVERY:
                reported = waited
                log.info("%s: still loading after %.0f s", plan.label, waited)

    def _keep_load_log(self, plan: ProfilePlan, lines: list[str]) -> None:
        folder = self.config.state_dir / "logs"
        name = re.sub(r"[^\w.@-]", "_", plan.label)[-120:]
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
            (folder / f"{name}.log").write_text("\n".join(lines) + "\n", encoding="utf-8")

    async def _stop_children(self) -> None:
        await asyncio.gather(*(child.stop() for child in list(self._children)))


async def _status(upstream: Upstream, path: str) -> int | None:
    try:
        return await upstream.status_of(path, timeout=5)
    except TimeoutError:
        return None


def _prepare_private_folder(state_dir: Path) -> Path:
    """Slot files hold users' text, so those that a power cut left go first."""
    for stale in state_dir.glob("private-*"):
        shutil.rmtree(stale, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix="private-", dir=state_dir)).absolute()
    for name in ("slots", "empty"):
        (folder / name).mkdir(mode=0o700)
    if SYSTEM_CONFIG.exists():
        log.warning(
            "%s exists, and newer llama-server builds apply it to every profile.", SYSTEM_CONFIG
        )
    return folder


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
