"""A search on demand, and what came of it. This is all that `tune` asks of a pool."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from draftgate import clock
from draftgate.errors import RequestError
from draftgate.policy.types import Observation, Situation
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool

LONGEST_SEARCH = 86_400.0  # seconds


@dataclass(frozen=True, slots=True)
class TuneRequest:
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
    advice: list[str] = field(default_factory=list)  # on getting a drafter


@dataclass(slots=True)
class TuneRun:
    """A search that somebody waits for."""

    model: ServedModel
    request: TuneRequest
    deadline: float
    say: Callable[[str], None]
    replays: list[tuple[str, Situation, Observation]] = field(default_factory=list)
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def outcome(self) -> Outcome:
        model, searcher = self.model, self.model.searcher
        if searcher is None:
            message = "The search failed. The gateway's log says why."
            raise RequestError(500, "internal_error", message)
        command = model.plain_command(model.best_profile) if self.replays else None
        is_complete = not searcher.was_cut_short
        advice = searcher.catalogue.found.advice()
        return Outcome(model.name, searcher.describe(), self.replays, is_complete, command, advice)


def tune_run_for(pool: Pool, request: TuneRequest, say: Callable[[str], None]) -> TuneRun:
    """Raises RequestError."""
    models = pool.models.values() if request.key else [pool.find(request.model)[0]]
    for model in models:
        if model.searcher and request.key in (None, model.searcher.catalogue.parent.key):
            return TuneRun(model, request, clock.now() + request.budget, say)
    cause = "serves another command or binary" if request.key else "launches nothing to search on"
    message = f"The gateway {cause}. Stop it, or give tune another state_dir."
    raise RequestError(404, "model_not_found", message)
