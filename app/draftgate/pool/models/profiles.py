"""Give each model its profiles, the user's own and the derived, with a backend for each."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from draftgate.config.schema import Config
from draftgate.engine.client.server import Facts
from draftgate.errors import DraftgateError
from draftgate.memory import Footprint, estimate, stated
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.backends.placement import Placement
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.health.watchdog import Watchdog
from draftgate.pool.models import stored
from draftgate.pool.models.catalogue import Catalogue
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.plan import ProfilePlan
from draftgate.pool.models.searcher import Searcher
from draftgate.pool.queue.scheduler import Scheduler
from draftgate.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ProfileSet:
    plans: dict[str, ProfilePlan]
    footprints: dict[str, Footprint]
    searcher: Searcher | None


@dataclass
class Profiles:
    _workspace: Workspace
    _placement: Placement
    _scheduler: Scheduler
    _watchdog: Watchdog
    _metrics: Metrics
    _on_failure: Callable[[Backend], None]

    def prepare(
        self, config: Config, own: dict[str, ProfilePlan], before: ServedModel | None
    ) -> ProfileSet:
        """Blocks, and changes nothing. A search goes on where its profiles are the same."""
        searcher, derived = before.searcher if before else None, []
        derives = config.models[next(iter(own.values())).model].search
        catalogue = searcher and searcher.catalogue
        if before and catalogue and (catalogue.own, catalogue.derives) == (own, derives):
            derived = [plan for plan in before.plans.values() if plan.parent]
        elif searcher := self._new_searcher(config, own):
            with suppress(DraftgateError):  # the search drops it when its turn comes
                derived = list(map(searcher.catalogue.plan_for, searcher.to_list()))
        plans = own | {plan.name: plan for plan in derived}
        return ProfileSet(plans, {name: self._footprint(p) for name, p in plans.items()}, searcher)

    def set_profiles(self, model: ServedModel, profile_set: ProfileSet) -> None:
        """For a config that has been read."""
        store, plans = self._workspace.store, profile_set.plans
        # A failed backend gets a new start too: its cause may have been mended outside the config.
        kept = {
            name: backend
            for name, backend in model.backends.items()
            if name in plans
            and backend.plan.runs_like(plans[name])
            and (backend.attached or backend.state is not State.FAILED)
        }
        if not kept:
            model.defaults, model.context, model.facts = None, None, Facts()
            model.allocation = stored.restore_allocation(store, plans)
            model.trust = stored.restore_trust(store, plans)
        for name, backend in kept.items():
            if backend.plan.config.memory != plans[name].config.memory:
                backend.note_footprint(profile_set.footprints[name])
            backend.replan(plans[name])
        model.searcher = profile_set.searcher
        stored.restore_audit(store, model, plans)
        self._install(model, plans, kept, profile_set.footprints)

    async def list_derived(self, model: ServedModel) -> None:
        """Bring the model's derived profiles in line with its search. Raises DraftgateError."""
        searcher = model.searcher
        if searcher is None:
            return
        wanted, catalogue = searcher.to_list(), searcher.catalogue

        def prepare() -> ProfileSet:
            plans = catalogue.own | {p.name: p for p in map(catalogue.plan_for, wanted)}
            new = {name: self._footprint(p) for name, p in plans.items() if name not in listed}
            return ProfileSet(plans, new, searcher)

        listed = set(model.plans)
        if listed != {*catalogue.own, *map(catalogue.name_of, wanted)}:
            profile_set = await asyncio.to_thread(prepare)
            if model.searcher is searcher and listed == set(model.plans):
                self._relist(model, profile_set)
        model.assign_hosts()

    async def look_again(self, model: ServedModel) -> None:
        """Give the model a new catalogue, if its drafters' files are no longer the same."""
        old = model.searcher
        if old is None or not await asyncio.to_thread(old.catalogue.is_outdated):
            return
        stored.store_model(
            self._workspace.store, model
        )  # which files it had, for the new catalogue
        profile_set = await asyncio.to_thread(
            self.prepare, self._workspace.config, old.catalogue.own, None
        )
        if model.searcher is old and profile_set.searcher:
            log.info("%s: the drafters on this machine have changed.", model.name)
            self._scheduler.stop_idle_work()
            profile_set.searcher.take_over(old)
            model.searcher = profile_set.searcher
            self._relist(model, profile_set)

    def _relist(self, model: ServedModel, profile_set: ProfileSet) -> None:
        store, plans = self._workspace.store, profile_set.plans
        stored.store_model(store, model)
        # A name stays the same when its drafter's file is replaced.
        listed = {name: b for name, b in model.backends.items() if name in plans}
        kept = {name: b for name, b in listed.items() if b.plan.key == plans[name].key}
        if kept != listed:
            explore = self._workspace.config.explore
            model.router = stored.restore_router(store, model.name, plans, explore=explore)
        for plan in plans.values():
            if model.router.add_profile(plan.profile):
                stored.restore_speeds(store, model.router, plan)
        self._install(model, plans, kept, profile_set.footprints)
        self._scheduler.reroute(self._placement.backends)

    def _install(
        self,
        model: ServedModel,
        plans: dict[str, ProfilePlan],
        kept: Mapping[str, Backend],
        footprints: Mapping[str, Footprint],
    ) -> None:
        backends = {
            name: kept.get(name) or self._new_backend(model, plan, footprints[name])
            for name, plan in plans.items()
        }
        model.set_profiles(plans, backends)
        if plans:
            self._metrics.declare(model.name, list(plans), list(plans))

    def _new_searcher(self, config: Config, own: dict[str, ProfilePlan]) -> Searcher | None:
        first = next((plan for plan in own.values() if plan.launch), None)
        if not (first and first.launch and first.launch.generates) or first.fault:
            return None
        derives, store = config.models[first.model].search, self._workspace.store
        catalogue = Catalogue(config, own, self._workspace.devices, derives=derives, store=store)
        return stored.restore_searcher(store, catalogue)

    def _new_backend(self, model: ServedModel, plan: ProfilePlan, footprint: Footprint) -> Backend:
        toggles = bool(stored.restore_toggle(self._workspace.store, plan)) and not plan.baseline
        backend = Backend(plan, footprint, self._changed, toggles=toggles)
        self._placement.models[backend] = model
        if backend.attached:
            self._watchdog.attach(backend, model)
        return backend

    def _changed(self, backend: Backend, has_failed: bool) -> None:
        self._watchdog.watch(backend)
        if has_failed:  # before those who wait for it are refused
            self._on_failure(backend)
        self._scheduler.backend_changed(backend, has_failed)

    def _footprint(self, plan: ProfilePlan) -> Footprint:
        launch, workspace = plan.launch, self._workspace
        if launch is None:
            return Footprint({})
        known = estimate(launch.args, launch.env, launch.cwd, workspace.devices, launch.info)
        with suppress(ValueError):
            earlier = Footprint.from_json(workspace.store.get("profiles", plan.key, "footprint"))
            # One that was measured before a device was known has counted it as the host.
            if earlier.gpus == known.gpus and (not known.peers or len(earlier.private) > 1):
                known = replace(earlier, peers=known.peers)
        return stated(plan.config.memory, known)
