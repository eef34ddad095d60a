"""A search on demand, and what came of it. This is all that `tune` asks of a pool."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from draftgate.errors import RequestError
from draftgate.idle.session import Errand
from draftgate.policy.types import Observation, Situation
from draftgate.pool.pool import Pool

LONGEST_SEARCH = 86_400.0


@dataclass(frozen=True, slots=True)
class Order:
    model: str | None = None
    key: str | None = None  # of its first launched profile, in place of its name
    budget: Annotated[float, Field(gt=0, le=LONGEST_SEARCH)] = 1200.0
    tokens: Annotated[int, Field(ge=8, le=8192)] | None = None
    fresh: bool = False


@dataclass(frozen=True, slots=True)
class Outcome:
    model: str
    search: dict[str, Any]  # as in the status
    replays: list[tuple[str, Situation, Observation]]
    complete: bool
    command: str | None  # the winner's


def errand_for(pool: Pool, order: Order, say: Callable[[str], None]) -> Errand:
    """Raises RequestError."""
    models = pool.models.values() if order.key else [pool.find(order.model)[0]]
    for model in models:
        if model.searcher and order.key in (None, model.searcher.catalogue.parent.key):
            return Errand(model, time.monotonic() + order.budget, say, order.tokens, order.fresh)
    cause = "serves another command or binary" if order.key else "launches nothing to search on"
    message = f"The gateway {cause}. Stop it, or give tune another state_dir."
    raise RequestError(404, "model_not_found", message)


def outcome_of(errand: Errand) -> Outcome:
    model, searcher = errand.model, errand.model.searcher
    if searcher is None:
        raise RequestError(500, "internal_error", "The search failed. The gateway's log says why.")
    winner = searcher.catalogue.name_of(searcher.search.winner)
    command = model.plain_command(winner) if winner in model.plans and errand.replays else None
    is_complete = not searcher.was_cut_short
    return Outcome(model.name, searcher.describe(), errand.replays, is_complete, command)
