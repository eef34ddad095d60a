"""Carry what is known of a model to and from the store."""

from collections.abc import Mapping
from functools import partial

from draftgate.policy.router import Router
from draftgate.pool.backends.allocation import Allocation
from draftgate.pool.cache.trust import Trust
from draftgate.pool.models.catalogue import Catalogue
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.plan import ProfilePlan, digest
from draftgate.pool.models.searcher import Searcher
from draftgate.search.audit import Audit
from draftgate.state.probes import StoredHandoff, StoredToggle
from draftgate.state.search import EstimatedGain, EstimatedSearch, GainState, SearchState
from draftgate.state.store import Store


def restore_router(
    store: Store, model: str, plans: Mapping[str, ProfilePlan], *, explore: bool = True
) -> Router:
    """A router that knows what was stored for these very profiles. Changed ones start afresh."""
    router = Router([plan.profile for plan in plans.values()], explore=explore)
    store.read("models", digest(model), "traffic", router.restore_traffic)
    for plan in plans.values():
        restore_speeds(store, router, plan)
    return router


def restore_speeds(store: Store, router: Router, plan: ProfilePlan) -> None:
    store.read("profiles", plan.key, "speeds", partial(router.restore_profile, plan.name))


def store_router(
    store: Store, model: str, plans: Mapping[str, ProfilePlan], router: Router
) -> None:
    store.put("models", digest(model), traffic=router.export_traffic())
    for name, plan in plans.items():
        store.put("profiles", plan.key, speeds=router.export_profile(name))


def restore_audit(store: Store, model: ServedModel, plans: Mapping[str, ProfilePlan]) -> None:
    """Pending requests are kept for as long as the user's command is the same."""
    if (key := _gain_key(plans)) != _gain_key(model.plans):
        model.audit = Audit(store.read("models", key, "audit", GainState.model_validate))
        earlier = store.read("models", key, "gain", EstimatedGain.model_validate)
        model.earlier_gain = earlier.describe() if earlier else None


def restore_searcher(store: Store, catalogue: Catalogue) -> Searcher:
    def measured(data: object) -> Searcher:
        return Searcher(catalogue, SearchState.model_validate(data))

    def estimated(data: object) -> Searcher:
        return Searcher(
            catalogue, EstimatedSearch.model_validate(data).migrated(catalogue.typed.key)
        )

    found = store.read("models", catalogue.key, "replays", measured)
    found = found or store.read("models", catalogue.key, "search", estimated)
    return found or Searcher(catalogue, None)


def restore_trust(store: Store, plans: Mapping[str, ProfilePlan]) -> Trust:
    """Only a failure is carried over. That hand-off works has to be shown again."""
    trust = Trust()
    stored = store.read("models", _handoff_key(plans), "handoff", StoredHandoff.model_validate)
    if stored and stored.root == "unavailable":
        trust.state = stored.root
    return trust


def restore_allocation(store: Store, plans: Mapping[str, ProfilePlan]) -> Allocation | None:
    return Allocation.from_json(store.get("models", _allocation_key(plans), "room"))


def restore_toggle(store: Store, plan: ProfilePlan) -> bool | None:
    """None until its binary has been probed."""
    stored = store.read("binaries", plan.binary_key, "toggle", StoredToggle.model_validate)
    return stored.root if stored else None


def store_model(store: Store, model: ServedModel) -> None:
    store_router(store, model.name, model.plans, model.router)
    store.put("models", _handoff_key(model.plans), handoff=model.trust.state)
    if model.audit.totals != GainState():
        store.put("models", _gain_key(model.plans), audit=model.audit.totals.model_dump())
    if model.allocation:
        store.put("models", _allocation_key(model.plans), room=model.allocation.to_json())
    searcher = model.searcher
    if searcher and (stamps := searcher.catalogue.first_stamps):
        store.put("models", searcher.catalogue.key, drafters=stamps)
    if searcher and (searcher.planner.has_measured or searcher.planner.dropped):
        found = searcher.planner.export().model_dump(mode="json")
        store.put("models", searcher.catalogue.key, replays=found)


def _handoff_key(plans: Mapping[str, ProfilePlan]) -> str:
    return digest(sorted({plan.launch.cache_layout for plan in plans.values() if plan.launch}))


def _allocation_key(plans: Mapping[str, ProfilePlan]) -> str:
    return digest("room", next((plan.key for plan in plans.values() if plan.launch), None))


def _gain_key(plans: Mapping[str, ProfilePlan]) -> str:
    """It changes with the user's command and its binary."""
    return digest("gain", next(((plan.model, plan.key) for plan in plans.values()), None))
