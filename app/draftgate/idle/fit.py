"""Foresee that a candidate will not fit in memory, and say which `-c` would let it."""

from draftgate.memory import HOST, Budget, context_with_room
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.models.model import ServedModel


def foreseen_overflow(workspace: Workspace, model: ServedModel, profile: str) -> str | None:
    """A GPU refuses a load that is too large, but a host swaps or kills, so that is not tried."""
    parent = model.plans[profile].parent
    if parent is None:
        return None
    machine = Budget.create("auto", workspace.devices)
    own, theirs = (machine.excess([model.backends[name].footprint]) for name in (profile, parent))
    if HOST in own and HOST not in theirs:
        return f"it does not fit: it needs about {own[HOST] / 2**30:.1f} GiB more than is free"
    return None


def advice_on_room(workspace: Workspace, model: ServedModel, backend: Backend) -> str:
    """To follow a sentence. Blocks."""
    parent, room = model.plans.get(backend.plan.parent or ""), model.allocation
    own, theirs = backend.plan.launch, parent.launch if parent else None
    if not (own and theirs and room):
        return ""
    context = (room.defaults + theirs.args).integer("-c") or room.context
    shorter = context_with_room(own, theirs.args, context, workspace.devices)
    return f". By an estimate, -c {shorter} in place of {context} makes room" if shorter else ""
