"""The pool as a whole: its parts put together, and a config applied to them."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from draftgate import clock
from draftgate.config.schema import Config
from draftgate.errors import ConfigError, RequestError
from draftgate.memory import Budget
from draftgate.notices import log_notices
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.backends.loader import Loader
from draftgate.pool.backends.placement import Placement
from draftgate.pool.backends.probing import Prober
from draftgate.pool.backends.recovery import Recovery
from draftgate.pool.backends.residency import Residency
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.cache.handoff import Handoffs
from draftgate.pool.cache.quiet_warming import QuietWarming
from draftgate.pool.cache.slot_files import SlotFiles
from draftgate.pool.cache.warmer import Warmer
from draftgate.pool.health.suspects import Suspects
from draftgate.pool.health.watchdog import Watchdog
from draftgate.pool.models.fallback import Fallback
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.plan import Plans, ProfilePlan, make_plans, preview_of
from draftgate.pool.models.profiles import Profiles, ProfileSet
from draftgate.pool.models.stored import restore_router, store_model
from draftgate.pool.models.upgrades import Upgrades
from draftgate.pool.queue.chooser import Chooser
from draftgate.pool.queue.scheduler import Scheduler
from draftgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

SAVE_EVERY = 5  # seconds
MEASURE_EVERY = 60  # seconds between two measurements of a backend's memory
LOOK_EVERY = 5  # seconds between two listings of the folders where drafters may be
# Requests wait this long for a model's other profiles once the first can serve.
START_UP_PATIENCE = 30.0


class Pool:
    def __init__(self, workspace: Workspace, metrics: Metrics) -> None:
        config = workspace.config
        self.models: dict[str, ServedModel] = {}
        self.placement = Placement(Budget.create(config.memory, workspace.devices))
        files = SlotFiles(workspace.slot_folder, config.slot_files_size)
        self.handoffs = Handoffs(files, enabled=config.handoff)
        chooser = Chooser(self.placement, self.handoffs)
        self.scheduler = Scheduler(chooser, self.handoffs, config.max_queue)
        self.warmer = Warmer(workspace, self.scheduler, self.handoffs)
        self.suspects = Suspects()
        prober = Prober(workspace, self.handoffs, lambda: not self.scheduler.running)
        self._loader = loader = Loader(workspace, self.placement, prober)
        self.watchdog = Watchdog(workspace, self.scheduler, metrics, loader.note_departure)
        self.residency = Residency(self.placement, self.scheduler, loader, self.handoffs)
        self.workspace = workspace
        self.profiles = Profiles(
            workspace, self.placement, self.scheduler, self.watchdog, metrics, self._go_back
        )
        self._fallbacks: dict[str, Fallback] = {}
        self.names: dict[str, ServedModel] = {}
        self.next_attempt: Callable[[ServedModel], object] = lambda _: None  # of idle work
        self._saving = asyncio.Lock()
        self._reloading = asyncio.Lock()
        self._recovery = Recovery(workspace, self.placement, self.scheduler, self.reload)
        self.upgrades = Upgrades(workspace, self.placement, self.scheduler, self.reload)

    @property
    def config(self) -> Config:
        return self.workspace.config

    @property
    def can_serve(self) -> bool:
        return self.scheduler.is_open and any(model.can_serve for model in self.models.values())

    def find(self, name: str | None) -> tuple[ServedModel, str | None]:
        """The model that a client's name stands for, and the profile that it pins."""
        if name in self.names:
            return self.names[name], None
        start, at, pin = (name or "").rpartition("@")
        if at and start in self.names:
            return self.names[start], pin
        lone = next(iter(self.models.values())) if len(self.models) == 1 or not name else None
        if not (name and self.config.router) and (model := self.names.get("default", lone)):
            return model, pin if at and pin in model.plans else None
        raise self.unknown(name, 400 if self.config.router else 404)

    def unknown(self, name: str | None, status: int) -> RequestError:
        cause = f"There is no model {name[:200]!r}." if name else "The request names no model."
        message = f"{cause} The models are {', '.join(self.names)}."
        return RequestError(status, "model_not_found", message)

    async def start(self) -> None:
        """Raises ConfigError where nothing loads yet, and it shows that nothing could."""
        plans = [plan for own in self.workspace.plans.values() for plan in own.values()]
        if not any(model.preload for model in self.config.models.values()):
            failures = map(ProfilePlan.foreseen_failure, plans)
            if await asyncio.to_thread(all, failures):
                failure = await asyncio.to_thread(plans[0].foreseen_failure)
                raise ConfigError(f"{plans[0].label}: {failure}")
        await self._apply(self.config, self.workspace.plans)

    async def run(self) -> None:
        """Until cancelled."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.residency.run())
                group.create_task(self._housekeeping())
                group.create_task(self.warmer.run())
                group.create_task(QuietWarming(self.warmer, self.placement, self.scheduler).run())
                group.create_task(_repeat(self.upgrades.check, self.upgrades.interval))
                group.create_task(_repeat(self._recovery.check, self._recovery.interval))
                group.create_task(_repeat(self._look_for_drafters, lambda: LOOK_EVERY))
        finally:
            self.watchdog.close()

    async def wait_for_first_loads(self) -> None:
        """Open the queue once all that fit have loaded, or some time after the first has."""
        settled, deadline = self.residency.settled, None
        while not settled.is_set() and (deadline is None or clock.now() < deadline):
            if deadline is None and any(b.state is State.READY for b in self.placement.backends):
                deadline = clock.now() + START_UP_PATIENCE
            with suppress(TimeoutError):
                await asyncio.wait_for(settled.wait(), 0.5)
        self.scheduler.open()

    async def reload(self, config: Config | None = None) -> None:
        """Restart only what changed. Raises DraftgateError, and then has changed nothing."""
        async with self._reloading:
            await self._reload(config or self.config)
            if config is None:  # only files have changed, and the old ones are gone
                self._fallbacks.clear()

    async def _reload(self, config: Config) -> None:
        plans, notices = await asyncio.to_thread(make_plans, config, self.workspace.devices)
        for plan in (plan for profiles in plans.values() for plan in profiles.values()):
            old = self.workspace.plans.get(plan.model, {}).get(plan.name)
            is_new = not (old and old.runs_like(plan))
            if is_new and (failure := await asyncio.to_thread(plan.foreseen_failure)):
                raise ConfigError(f"{plan.label}: {failure}")
        log_notices(notices)
        await self._apply(config, plans)

    def unload(self, model: ServedModel) -> None:
        """Its backends stop once their requests have ended, and load for the next one."""
        log.info("%s: unloading, as was asked", model.name)
        model.note_unload()
        self.scheduler.stop_idle_work()

    async def save(self) -> None:
        if await self.workspace.repair() or any(model.unsaved for model in self.models.values()):
            self._collect()
            async with self._saving:
                await self.workspace.save()

    def _collect(self) -> None:
        for model in self.models.values():
            model.unsaved = False
            store_model(self.workspace.store, model)

    async def _housekeeping(self) -> None:
        for second in itertools.count(1):
            await asyncio.sleep(1)
            self.scheduler.dispatch()  # some waits end with time alone
            if second % SAVE_EVERY == 0:
                await asyncio.shield(self.save())
                await self.handoffs.files.sweep(clock.now())
            if second % MEASURE_EVERY == 0:
                for backend in [b for b in self.placement.backends if b.state is State.READY]:
                    await self._loader.measure(backend)

    async def _look_for_drafters(self) -> None:
        """In a task of its own, as a slow disk must not hold up the housekeeping."""
        for model in list(self.models.values()):
            await self.profiles.look_again(model)

    async def _apply(self, config: Config, plans: Plans) -> None:
        workspace = self.workspace
        budget = Budget.create(config.memory, workspace.devices)
        self._collect()
        profile_sets = {
            name: await asyncio.to_thread(self.profiles.prepare, config, own, self.models.get(name))
            for name, own in plans.items()
        }
        previews = {name: await asyncio.to_thread(preview_of, own) for name, own in plans.items()}
        # Nothing below waits or fails, so no request sees half a config.
        self.scheduler.stop_idle_work()
        self._collect()
        now, former = clock.now(), workspace.config
        self._fallbacks = {
            name: self._fallback_for(model, former, now)
            for name, model in self.models.items()
            if name in plans
        }
        workspace.config, workspace.plans, self.placement.budget = config, plans, budget
        self.scheduler.max_queue, self.placement.models_max = config.max_queue, config.models_max
        self.handoffs.enabled, self.handoffs.files.cap = config.handoff, config.slot_files_size
        self.suspects.clear()
        before, self.models = self.models, {}
        for name, model in before.items():
            if name not in plans:
                self.profiles.set_profiles(model, ProfileSet({}, {}, None))
        for name, profile_set in profile_sets.items():
            self._serve(name, before.get(name), profile_set, anew=config.explore != former.explore)
            self.models[name].preview = previews[name]
        self.names = {
            name: model
            for model in self.models.values()
            for name in (model.name, *model.config.aliases)
        }
        self.scheduler.reroute(self.placement.backends)

    def _serve(
        self, name: str, served: ServedModel | None, profile_set: ProfileSet, *, anew: bool
    ) -> None:
        config, profiles = self.config, profile_set.plans
        if served is None or anew or _rules_of(served.plans) != _rules_of(profiles):
            router = restore_router(self.workspace.store, name, profiles, explore=config.explore)
        else:
            router = served.router
        served = served or ServedModel(name, config.models[name], router, clock.now())
        served.config, served.router = config.models[name], router
        self.profiles.set_profiles(served, profile_set)
        served.context = served.context or _stated_context(profiles)
        self.models[name] = served

    def _fallback_for(self, model: ServedModel, config: Config, now: float) -> Fallback:
        """A config that is replaced before any of it has loaded is none to go back to."""
        has_loaded = any(b.life.ready_since is not None for b in model.backends.values())
        earlier = None if has_loaded else self._fallbacks.get(model.name)
        return earlier or Fallback.of(model, config, now)

    def _go_back(self, backend: Backend) -> None:
        """With the whole model, since old and new profiles side by side might answer apart."""
        workspace, name = self.workspace, backend.plan.model
        model, fallback = self.models.get(name), self._fallbacks.get(name)
        if not (model and fallback and model.backends.get(backend.name) is backend):
            return
        if not fallback.is_needed_after(backend, clock.now()):
            return
        log.error(
            "%s does not load as changed, so %s goes back to how it was.", backend.label, name
        )
        del self._fallbacks[name]
        self._collect()
        kept = fallback.config.model_copy(update={"aliases": model.config.aliases})
        workspace.config = self.config.model_copy(
            update={"models": self.config.models | {name: kept}}
        )
        own = {key: plan for key, plan in fallback.profile_set.plans.items() if not plan.parent}
        workspace.plans = workspace.plans | {name: own}
        self._serve(name, model, fallback.profile_set, anew=False)
        self.scheduler.reroute(self.placement.backends)


async def _repeat(check: Callable[[], Awaitable[None]], interval: Callable[[], float]) -> None:
    while True:
        await asyncio.sleep(interval())
        with suppress(OSError):  # as when descriptors run out; the next check tries again
            await check()


def _stated_context(plans: Mapping[str, ProfilePlan]) -> int | None:
    """What to list for a model that has not been loaded yet."""
    return next((plan.launch.context for plan in plans.values() if plan.launch), None)


def _rules_of(plans: Mapping[str, ProfilePlan]) -> list[object]:
    return [(plan.key, plan.profile) for plan in plans.values()]
