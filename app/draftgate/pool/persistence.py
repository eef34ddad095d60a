"""Carry a model's router to and from the store."""

from collections.abc import Mapping
from functools import partial

from draftgate.pool.plan import ProfilePlan, digest
from draftgate.routing.router import Router
from draftgate.telemetry.store import Store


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
