"""Notice that a llama-server binary was replaced, and move to the new one when idle.

A running process is all that is left of the old build. So it is stopped only after the new
binary has loaded the model once, on the CPU, where it takes no memory from the GPU.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftgate import clock
from draftgate.errors import DraftgateError
from draftgate.pool.backends.life import LONGEST_REST, Event, State
from draftgate.pool.backends.placement import Placement
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.models.plan import ProfilePlan, binary_key_of, make_plans
from draftgate.pool.queue.scheduler import Scheduler

log = logging.getLogger(__name__)

CHECK_EVERY = 5.0  # seconds; each check lists the binary's folder
USUAL_QUIET = 120.0  # seconds, where idle_after is off


@dataclass
class Upgrades:
    _workspace: Workspace
    _placement: Placement
    _scheduler: Scheduler
    _reload: Callable[[], Awaitable[None]]
    _replaced: dict[Path, str] = field(default_factory=dict)  # each binary, with its new key
    _not_before: float = 0.0
    _failure: str | None = None

    def advice(self, model: str) -> list[str]:
        paths = {plan.launch.program.path for plan in self._plans(model) if plan.launch}
        return [self._notice(path) for path in self._replaced if path in paths]

    def interval(self) -> float:
        return min(CHECK_EVERY, self._quiet)

    async def check(self) -> None:
        now = clock.now()
        known = {p.launch.program.path: p.binary_key for p in self._plans() if p.launch}
        keys = await asyncio.to_thread(lambda: {path: binary_key_of(path) for path in known})
        replaced = {path: key for path, key in keys.items() if key != known[path]}
        if replaced != self._replaced:
            for path in replaced.keys() - self._replaced.keys():
                log.info("%s was replaced. The backends move to it when idle.", path)
            if self._failure and not replaced:  # the old file is back, so its profiles load again
                with suppress(DraftgateError):
                    await self._reload()
            # A build writes its files one by one, so they must first stay as they are.
            self._replaced, self._failure, self._not_before = replaced, None, now + self._quiet
            # The search would stop the old process, and compare two builds as if they were one.
            self._scheduler.hold_idle_work(bool(replaced))
        if replaced and now >= self._not_before and self._is_idle(now):
            await self._move(now)
        if self._failure:
            self._keep_running_backends(now)

    async def _move(self, now: float) -> None:
        try:
            await self._try_on_the_cpu()
            if self._is_idle(now):
                await self._reload()
                log.info("Moving to the new llama-server.")
                self._replaced, self._failure = {}, None
                self._scheduler.hold_idle_work(False)
        except DraftgateError as error:
            self._failure, self._not_before = str(error).rstrip("."), now + LONGEST_REST
            for path in self._replaced:
                log.error("%s", self._notice(path))

    async def _try_on_the_cpu(self) -> None:
        """Each profile that is running, as there is nothing to lose for the others."""
        workspace = self._workspace
        plans, _ = await asyncio.to_thread(make_plans, workspace.config, workspace.devices)
        running = (b.plan for b in self._placement.holders())
        for model, name in {(plan.model, plan.parent or plan.name) for plan in running}:
            plan = plans.get(model, {}).get(name)
            if plan and plan.launch and plan.launch.program.path in self._replaced:
                trial = replace(plan, name="new-build", launch=plan.launch.smallest())
                await (await workspace.start(trial)).stop(grace=0)

    def _keep_running_backends(self, now: float) -> None:
        """Mark the other profiles as failed, or a swap to one would end the old process."""
        for backend, model in list(self._placement.models.items()):
            launch = backend.plan.launch
            is_served = any(other.state is State.READY for other in model.backends.values())
            is_broken = launch and launch.program.path in self._replaced
            if is_served and is_broken and backend.state is State.STOPPED and not backend.retired:
                backend.on(Event.LOAD, now)
                backend.on(Event.REFUSED, now, self._failure)

    @property
    def _quiet(self) -> float:
        return self._workspace.config.idle_after or USUAL_QUIET

    def _is_idle(self, now: float) -> bool:
        return self._scheduler.seconds_without_requests(now) >= self._quiet

    def _plans(self, model: str | None = None) -> list[ProfilePlan]:
        every = (plan for own in self._workspace.plans.values() for plan in own.values())
        return [plan for plan in every if model in (None, plan.model)]

    def _notice(self, path: Path) -> str:
        if self._failure is None:
            quiet = f"{self._quiet:.0f} s"
            return f"{path} was replaced. The backends move to it after {quiet} with no request."
        return (
            f"{path} was replaced, and the new one does not load: {self._failure}. What is running "
            "stays on the old build, and the search waits. Repair it, or put the old one back."
        )
