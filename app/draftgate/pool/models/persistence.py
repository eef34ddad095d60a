"""Carry what is known of a model to and from the store."""

from collections.abc import Mapping
from functools import partial

from draftgate.policy.gain import Gain
from draftgate.policy.router import Router
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.plan import ProfilePlan, digest
from draftgate.state.store import Store


def restore_router(
    store: Store, model: str, plans: Mapping[str, ProfilePlan], *, explore: bool = True
) -> Router:
    """A router that knows what was stored for these very profiles. Changed ones start afresh."""
    router = Router([plan.profile for plan in plans.values()], explore=explore)
    parts = [(router.restore_traffic, store.get("models", digest(model), "traffic"))]
    for name, plan in plans.items():
        restore = partial(router.restore_profile, name)
        parts.append((restore, store.get("profiles", plan.key, "speeds")))
    for restore_part, data in parts:
        try:
            if data is not None:
                restore_part(data)
        except ValueError as error:
            store.set_aside(str(error))
    return router


def store_router(
    store: Store, model: str, plans: Mapping[str, ProfilePlan], router: Router
) -> None:
    store.put("models", digest(model), traffic=router.export_traffic())
    for name, plan in plans.items():
        store.put("profiles", plan.key, speeds=router.export_profile(name))


def restore_gain(store: Store, plans: Mapping[str, ProfilePlan]) -> Gain:
    data = store.get("models", _gain_key(plans), "gain")
    try:
        return Gain() if data is None else Gain.restore(data)
    except ValueError as error:
        store.set_aside(str(error))
        return Gain()


def store_model(store: Store, model: ServedModel) -> None:
    store_router(store, model.name, model.plans, model.router)
    store.put("models", handoff_key(model.plans), handoff=model.trust.state)
    if model.gain.command.requests:
        store.put("models", _gain_key(model.plans), gain=model.gain.export())
    if model.allocation:
        store.put("models", allocation_key(model.plans), room=model.allocation.to_json())
    if model.searcher and (stamps := model.searcher.catalogue.first_stamps):
        store.put("models", model.searcher.catalogue.key, drafters=stamps)
    if model.searcher and model.searcher.search.proven:
        store.put("models", model.searcher.catalogue.key, search=model.searcher.search.export())


def handoff_key(plans: Mapping[str, ProfilePlan]) -> str:
    return digest(sorted({plan.launch.cache_layout for plan in plans.values() if plan.launch}))


def allocation_key(plans: Mapping[str, ProfilePlan]) -> str:
    return digest("room", next((plan.key for plan in plans.values() if plan.launch), None))


def _gain_key(plans: Mapping[str, ProfilePlan]) -> str:
    """It changes with the user's command and its binary."""
    return digest("gain", next(((plan.model, plan.key) for plan in plans.values()), None))
