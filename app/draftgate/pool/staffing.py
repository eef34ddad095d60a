"""Give each model its profiles, the user's own and the derived, with a backend for each."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from draftgate.config.schema import Config
from draftgate.errors import DraftgateError
from draftgate.memory import Footprint, estimate, stated
from draftgate.pool.backend import Backend
from draftgate.pool.idle.catalogue import Catalogue
from draftgate.pool.idle.searcher import Searcher
from draftgate.pool.life import State
from draftgate.pool.model import ServedModel
from draftgate.pool.persistence import (
    handoff_key,
    restore_gain,
    restore_router,
    room_key,
    store_model,
)
from draftgate.pool.placement import Placement
from draftgate.pool.plan import ProfilePlan
from draftgate.pool.room import Room
from draftgate.pool.scheduler import Scheduler
from draftgate.pool.trust import Trust
from draftgate.pool.watchdog import Watchdog
from draftgate.pool.workspace import Workspace
from draftgate.telemetry.metrics import Metrics


@dataclass(frozen=True, slots=True)
class Roster:
    plans: dict[str, ProfilePlan]
    footprints: dict[str, Footprint]
    searcher: Searcher | None


class Staffing:
    def __init__(
        self,
        workspace: Workspace,
        placement: Placement,
        scheduler: Scheduler,
        watchdog: Watchdog,
        metrics: Metrics,
    ) -> None:
        self._workspace = workspace
        self._placement = placement
        self._scheduler = scheduler
        self._watchdog = watchdog
        self._metrics = metrics
        self.on_failure: Callable[[Backend], None] = lambda _: None

    def draw_up(
        self, config: Config, own: dict[str, ProfilePlan], before: ServedModel | None
    ) -> Roster:
        """Blocks, and changes nothing. A search goes on where its profiles are the same."""
        searcher, derives = before and before.searcher, config.models[_first(own).model].search
        derived = [plan for plan in before.plans.values() if plan.parent] if before else []
        if not (
            searcher and (searcher.catalogue.own, searcher.catalogue.derives) == (own, derives)
        ):
            searcher, derived = self._new_searcher(config, own), []
            try:
                derived = (
                    [searcher.catalogue.plan_for(c) for c in searcher.to_list()] if searcher else []
                )
            except DraftgateError:  # the search drops it when its turn comes
                derived = []
        plans = own | {plan.name: plan for plan in derived}
        return Roster(plans, {name: self._footprint(p) for name, p in plans.items()}, searcher)

    def staff(self, model: ServedModel, roster: Roster) -> None:
        """For a config that has been read."""
        store, plans = self._workspace.store, roster.plans
        # A failed backend gets a new start too: its cause may have been mended outside the config.
        kept = {
            name: backend
            for name, backend in model.backends.items()
            if name in plans
            and backend.plan.runs_like(plans[name])
            and (backend.attached or backend.state is not State.FAILED)
        }
        if not kept:
            model.defaults, model.context, model.trust = None, None, Trust()
            model.room = Room.from_json(store.get("models", room_key(plans), "room"))
            if store.get("models", handoff_key(plans), "handoff") == "unavailable":
                model.trust.doubt()
        for name, backend in kept.items():
            if backend.plan.config.memory != plans[name].config.memory:
                backend.note_footprint(roster.footprints[name])
            backend.replan(plans[name])
        model.searcher, model.gain = roster.searcher, restore_gain(store, plans)
        self._install(model, plans, kept, roster.footprints)

    async def list_derived(self, model: ServedModel) -> None:
        """Bring the model's derived profiles in line with its search. Raises DraftgateError."""
        searcher = model.searcher
        if searcher is None:
            return
        wanted, catalogue = searcher.to_list(), searcher.catalogue

        def prepare() -> Roster:
            plans = catalogue.own | {p.name: p for p in map(catalogue.plan_for, wanted)}
            new = {name: self._footprint(p) for name, p in plans.items() if name not in listed}
            return Roster(plans, new, searcher)

        listed = set(model.plans)
        if listed != {*catalogue.own, *map(catalogue.name_of, wanted)}:
            roster = await asyncio.to_thread(prepare)
            if model.searcher is searcher and listed == set(model.plans):
                self._relist(model, roster)
        model.favour_the_winner()

    async def look_again(self, model: ServedModel) -> None:
        """For drafters, now that the model's files have been fetched."""
        old = model.searcher
        assert old
        old.catalogue.lacks_header = False
        roster = await asyncio.to_thread(
            self.draw_up, self._workspace.config, old.catalogue.own, None
        )
        if model.searcher is old and roster.searcher and not roster.searcher.catalogue.lacks_header:
            model.searcher = roster.searcher
            self._relist(model, roster)

    def _relist(self, model: ServedModel, roster: Roster) -> None:
        store, explore = self._workspace.store, self._workspace.config.explore
        store_model(store, model)
        model.router = restore_router(store, model.name, roster.plans, explore=explore)
        self._install(model, roster.plans, model.backends, roster.footprints)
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
        model.staff(plans, backends)
        if plans:
            self._metrics.declare(model.name, list(plans), list(plans))

    def _new_searcher(self, config: Config, own: dict[str, ProfilePlan]) -> Searcher | None:
        first = next((plan for plan in own.values() if plan.launch), None)
        if not (first and first.launch and first.launch.generates) or first.fault:
            return None
        derives, store = config.models[first.model].search, self._workspace.store
        catalogue = Catalogue(config, own, self._workspace.devices, derives=derives)
        try:
            return Searcher(catalogue, store.get("models", catalogue.key, "search"))
        except ValueError as error:
            store.set_aside(str(error))
            return Searcher(catalogue, None)

    def _new_backend(self, model: ServedModel, plan: ProfilePlan, footprint: Footprint) -> Backend:
        known = self._workspace.store.get("binaries", plan.binary_key, "toggle") is True
        backend = Backend(plan, footprint, self._changed, toggles=known and not plan.baseline)
        self._placement.models[backend] = model
        if backend.attached:
            self._watchdog.attach(backend, model)
        return backend

    def _changed(self, backend: Backend, setback: bool) -> None:
        self._watchdog.watch(backend)
        if setback:  # before those who wait for it are refused
            self.on_failure(backend)
        self._scheduler.backend_changed(backend, setback)

    def _footprint(self, plan: ProfilePlan) -> Footprint:
        launch, workspace = plan.launch, self._workspace
        if launch is None:
            return Footprint({})
        try:
            known = Footprint.from_json(workspace.store.get("profiles", plan.key, "footprint"))
        except ValueError:
            args = launch.dialect.with_implied(launch.args)
            known = estimate(args, launch.env, launch.cwd, workspace.devices)
        return stated(plan.config.memory, known)


def _first(plans: Mapping[str, ProfilePlan]) -> ProfilePlan:
    return next(iter(plans.values()))
