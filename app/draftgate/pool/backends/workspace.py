"""What any command needs to launch backends: the state folder, locked, and a way to start one."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from draftgate.config.schema import Config
from draftgate.engine.args.config_ini import SYSTEM_CONFIG
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.server import LoadError, Server
from draftgate.engine.client.upstream import create_session
from draftgate.engine.process.child import Reaper
from draftgate.engine.process.child_log import ChildLog
from draftgate.engine.process.devices import peers_of
from draftgate.engine.process.log_file import LogFile
from draftgate.engine.process.starting import PortTaken, Starter
from draftgate.errors import DraftgateError
from draftgate.memory import Devices, read_devices, with_listed
from draftgate.notices import WARNING, log_notices
from draftgate.pool.models.plan import Plans, ProfilePlan, make_plans
from draftgate.state.lock import StateLock
from draftgate.state.store import Store

RPC_LOAD_TIMEOUT = 3600.0  # seconds; 120 GB of weights take 17 minutes to cross a gigabit link


@dataclass(eq=False, repr=False)
class Workspace:
    config: Config
    plans: Plans
    devices: Devices
    store: Store
    _lock: StateLock
    _starter: Starter

    @property
    def slot_folder(self) -> Path:
        return self._starter.slot_folder

    @classmethod
    @asynccontextmanager
    async def open(cls, config: Config, purpose: str) -> AsyncIterator["Workspace"]:
        """Lock `state_dir` in the name of the command `purpose`. Children end with the block."""
        devices = await asyncio.to_thread(read_devices)
        plans, notices = await asyncio.to_thread(make_plans, config, devices)
        log_notices(notices + await asyncio.to_thread(_notices_of_the_machine))
        async with AsyncExitStack() as stack:
            lock = stack.enter_context(StateLock(config.state_dir, purpose))
            launches = [p.launch for own in plans.values() for p in own.values() if p.launch]
            devices = await asyncio.to_thread(with_listed, devices, launches)
            store = Store(config.state_dir)
            await asyncio.to_thread(store.load)
            folder = lock.private_folder
            reaper = await asyncio.to_thread(Reaper, folder)
            stack.push_async_callback(asyncio.to_thread, reaper.close)
            starter = Starter(await stack.enter_async_context(create_session()), folder, reaper)
            await asyncio.to_thread(starter.make_folders)
            stack.push_async_callback(starter.stop_all)
            yield cls(config, plans, devices, store, lock, starter)

    async def publish(self, url: str) -> None:
        await asyncio.to_thread(self._lock.publish, url)

    async def save(self) -> None:
        await self.repair()
        await asyncio.to_thread(self.store.snapshot())

    async def repair(self) -> bool:
        """Make the state folder again if it was deleted. Returns whether the speeds went too."""

        def remake() -> bool:
            with suppress(OSError, DraftgateError):  # what needs the folder reports it
                self._lock.renew()
                self._starter.make_folders()
            return self.store.is_lost()

        return await asyncio.to_thread(remake)

    async def start(self, plan: ProfilePlan, defaults: LlamaArgs | None = None) -> Server:
        """Launch or attach, and return once healthy. Raises LoadError, and attaching NoSocket.

        `defaults` are `resolved_defaults()` of the model's first load.
        """
        if plan.launch is None:
            server = await self._starter.attach(plan.config.url or "", plan.config.api_key)
            server.facts.slots = plan.config.slots or server.facts.slots
            return server
        if plan.fault:
            raise LoadError(plan.fault)
        await self.repair()
        args = plan.launch.completed(plan.model, defaults or LlamaArgs(), self.slot_folder)
        with suppress(PortTaken):
            return await self._launch(plan, plan.launch, args)
        return await self._launch(plan, plan.launch, args)

    async def _launch(self, plan: ProfilePlan, launch: Launch, args: LlamaArgs) -> Server:
        file = LogFile(launch.log_file) if launch.log_file else None
        output, timeout = ChildLog(plan.label, file), self.config.load_timeout
        if peers_of(args) and "load_timeout" not in self.config.model_fields_set:
            timeout = RPC_LOAD_TIMEOUT
        try:
            return await self._starter.launch(plan.label, launch, args, output, timeout)
        finally:  # not awaited: a cancellation here would lose the server
            asyncio.get_running_loop().run_in_executor(None, self._keep_load_log, plan, output)

    def _keep_load_log(self, plan: ProfilePlan, output: ChildLog) -> None:
        folder = self.config.state_dir / "logs"
        name = re.sub(r"[^\w.@-]", "_", plan.label)[-120:]
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
            (folder / f"{name}.log").write_text("\n".join(output.startup) + "\n", encoding="utf-8")


def _notices_of_the_machine() -> list[str]:
    applies = "exists, and newer llama-server builds apply it to every profile."
    return [f"{WARNING}{SYSTEM_CONFIG} {applies}"] if SYSTEM_CONFIG.exists() else []
