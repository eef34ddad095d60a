"""Which task a model's idle work does next, when it may begin, and why not sooner."""

from typing import Any

from draftgate import clock
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool
from draftgate.search import budget
from draftgate.search.jobs import Task


def pause_needed(pool: Pool, model: ServedModel) -> float | None:
    """The least seconds without a request. None where the model has no idle work."""
    is_private = not model.searcher or model.searcher.catalogue.launch.logs_prompts
    return None if is_private else pool.config.idle_after_of(model.name)


def next_task(
    pool: Pool, model: ServedModel, idle_after: float, at_risk: float
) -> tuple[Task, budget.Wait] | None:
    assert model.searcher
    hosts = model.hosts.get(model.best_profile, ())
    is_out = not any(host.backend.state is not State.STOPPED for host in hosts)
    tasks = model.searcher.planner.tasks(model.audit, winner_is_out=is_out)
    idle = pool.scheduler.idle_seconds(clock.now())
    return budget.next_task(tasks, model.audit.totals, idle_after, at_risk, idle)


def seconds_at_risk(pool: Pool, model: ServedModel) -> float:
    """What a request would lose, if it came at the worst moment of idle work."""
    ready = [b for b in model.backends.values() if b.state is State.READY]
    alone = [b.server for b in ready if not pool.placement.fit_together([b, b])]
    load = max((server.load_seconds for server in alone if server), default=0.0)
    return load + pool.warmer.seconds_at_risk(model)


def obstacle(pool: Pool, model: ServedModel) -> str | None:
    """What keeps idle work off however long the pause is, as a clause."""
    now = clock.now()
    ready = [b for b in model.backends.values() if b.state is State.READY and not b.attached]
    if not (model.wanted and any(not backend.is_asleep(now) for backend in ready)):
        return "the model is not loaded, and idle work does not load it"
    degraded = next(filter(None, (backend.degraded for backend in ready)), None)
    return degraded or pool.warmer.why_not_drop(model)


def next_attempt(pool: Pool, model: ServedModel) -> dict[str, Any] | None:
    """For the status. `seconds` holds if no request comes meanwhile."""
    searcher, idle_after, now = model.searcher, pause_needed(pool, model), clock.now()
    if searcher is None or idle_after is None:
        return None
    if searcher.measuring:
        return {"seconds": 0, "why": "it is running now"}
    idle = pool.scheduler.idle_seconds(now)
    if found := next_task(pool, model, idle_after, seconds_at_risk(pool, model)):
        seconds, why = found[1].seconds - idle, obstacle(pool, model) or searcher.obstacle
        why = why or found[1].why
    elif not searcher.has_stand_ins and searcher.planner.waits_for_requests():
        seconds, why = idle_after - idle, obstacle(pool, model) or budget.ONLY_A_PAUSE
    elif searcher.retry_at is not None:
        seconds, why = searcher.retry_at - now, "what was dropped gets another try then"
    elif searcher.planner.waits_for_requests():
        seconds, why = idle_after, "it needs more of your requests to replay"
    else:
        return None
    return {"seconds": max(0, round(seconds)), "why": why}
