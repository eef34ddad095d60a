"""Load a degraded backend again once its device or its memory is back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from draftgate import clock
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.process.devices import REMOTE, list_devices, silent_peers
from draftgate.errors import DraftgateError
from draftgate.memory.devices import read_free
from draftgate.memory.estimates import CUDA_CONTEXT
from draftgate.memory.nvml import read_gpus
from draftgate.pool.backends.allocation import FREE_NOISE, Allocation, Shortage
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import Event, State
from draftgate.pool.backends.placement import Placement
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.queue.scheduler import Scheduler

CHECK_EVERY = 5.0  # seconds
FIRST_PAUSE = 30.0  # seconds, or idle_after if that is less; it doubles with each vain try
MOST_DOUBLINGS = 8
UNLOGGED = CUDA_CONTEXT + FREE_NOISE  # what a process may hold beside the buffers in its log


@dataclass
class Recovery:
    _workspace: Workspace
    _placement: Placement
    _scheduler: Scheduler
    _reload: Callable[[], Awaitable[None]]
    # When each backend was loaded again in vain.
    _tries: WeakKeyDictionary[Backend, list[float]] = field(default_factory=WeakKeyDictionary)

    def interval(self) -> float:
        return min(CHECK_EVERY, self._pause(0))

    async def check(self) -> None:
        for backend in self._placement.backends:
            await self._check(backend)

    async def _check(self, backend: Backend) -> None:
        shortage, life, tries = backend.shortage, backend.life, self._tries.setdefault(backend, [])
        if life.state is State.READY and shortage is None:
            tries.clear()
        lost_a_device = life.state is State.FAILED and shortage and shortage.missing
        is_waiting = life.state is State.READY or lost_a_device
        if not (shortage and is_waiting) or backend in self._placement.reloading:
            return
        if tries and clock.now() - tries[-1] < self._pause(len(tries) - 1):
            return
        is_over = await self._is_over(backend, shortage)
        if is_over is None:  # only a load can tell, and that should keep nobody waiting
            idle = self._scheduler.seconds_without_requests(clock.now())
            is_over = idle >= self._pause(len(tries))
        if is_over and backend.life is life and backend in self._placement.models:
            tries.append(clock.now())
            await self._load_again(backend)

    def _pause(self, tries: int) -> float:
        first = min(FIRST_PAUSE, self._workspace.config.idle_after or FIRST_PAUSE)
        return first * 2.0 ** min(tries, MOST_DOUBLINGS)

    async def _is_over(self, backend: Backend, shortage: Shortage) -> bool | None:
        launch, server = backend.plan.launch, backend.server
        assert launch
        if shortage.missing:
            peers = [n.removeprefix(REMOTE) for n in shortage.missing if n.startswith(REMOTE)]
            if peers:
                return not await silent_peers(peers)
            listed = await asyncio.to_thread(list_devices, launch.program, launch.env)
            return set(shortage.missing) <= {device.label for device in listed}
        model = self._placement.models.get(backend)
        if not (server and model) or (model.allocation and model.allocation.has_lapsed()):
            return None
        # An RPC server tells nobody else what is free, and a small shortage is lost in the noise.
        uses = Allocation.of(server, LlamaArgs()).devices
        wanted = {
            name: free - uses[name].total - UNLOGGED
            for name, free in shortage.wanted_free.items()
            if not name.startswith(REMOTE) and free - uses[name].free > UNLOGGED
        }
        if not wanted:
            return None
        free = await asyncio.to_thread(read_free, self._workspace.devices, launch, list(wanted))
        return all(free.get(name, 0) >= size for name, size in wanted.items())

    async def _load_again(self, backend: Backend) -> None:
        backends, devices = self._placement.models[backend].backends, self._workspace.devices
        for each in backends.values():
            if each.state is State.FAILED and (each.degraded or each.plan.parent):
                each.on(Event.RESTED, clock.now())
        if backend.state is State.READY:
            self._placement.reloading.add(backend)
        self._scheduler.reroute(list(backends.values()))
        # What is learned from now on must not be filed under a machine with no GPU.
        if not devices.gpus and (gpus := await asyncio.to_thread(read_gpus)):
            self._workspace.devices = replace(devices, gpus=gpus)
            with suppress(DraftgateError):  # the next load reports it
                await self._reload()
