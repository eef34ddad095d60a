"""The pool's state, for the status JSON and the gauges."""

import asyncio
import platform
from collections import Counter
from dataclasses import asdict
from typing import Any

from draftgate.engine.args.plain_command import public_command
from draftgate.memory import Devices, usage
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.models.drafters import describe_drafters
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.verdict import Verdict
from draftgate.pool.pool import Pool
from draftgate.telemetry.metrics import Gain, Gauges, Metrics

Usage = dict[Backend, dict[str, int]]


async def describe_pool(pool: Pool) -> dict[str, Any]:
    memory = await _usage(pool)
    return {
        "machine": _machine(pool.workspace.devices),
        "memory": {"budget": dict(pool.placement.budget.limits)},
        "models": {name: _model(pool, model, memory) for name, model in pool.models.items()},
    }


async def read_gauges(pool: Pool) -> Gauges:
    memory = await _usage(pool)
    named = {
        (model.name, backend.name): backend
        for model in pool.models.values()
        for backend in _in_use(model)
    }
    leases = pool.scheduler.leases
    budget = pool.placement.budget.limits
    return Gauges(
        waiting={name: model.waiting for name, model in pool.models.items()},
        in_flight=Counter((x.ticket.model.name, x.profile) for x in leases if not x.ticket.light),
        up={key: backend.state is State.READY for key, backend in named.items()},
        failed={key: _is_down_by_fault(backend) for key, backend in named.items()},
        degraded={key: bool(backend.degraded) for key, backend in named.items()},
        memory={
            (*key, device): size
            for key, backend in named.items()
            for device, size in (memory.get(backend) or dict.fromkeys(budget, 0)).items()
        },
        budget=budget,
    )


def count_gains(pool: Pool, metrics: Metrics) -> None:
    """Before a scrape. Nothing is counted until the verdict has a ratio."""
    for model in pool.models.values():
        if (verdict := verdict_of(pool, model)).found:
            # An `off` that was never timed counts as level.
            to_off = None if model.plans[model.command].baseline else verdict.to_off or 1.0
            metrics.compared(model.name, Gain(*model.audit.since_start(), to_off))


def rule_warnings(pool: Pool, model: ServedModel) -> list[str]:
    """What a rule costs where the profile that it sends requests to is not loaded beside it."""
    warnings = []
    for name, plan in model.plans.items():
        if plan.parent:
            continue
        rules = {"max_context": plan.config.max_context, "turns": plan.config.turns != "any"}
        own = model.hosts[name][0].backend
        others = [host.backend for p, hosts in model.hosts.items() if p != name for host in hosts]
        at_hand = any(b is own or pool.placement.fit_together([own, b]) for b in others)
        if any(rules.values()) and others and not at_hand:
            loads = [b.server.load_seconds for b in (own, *others) if b.server]
            cost = f"a load of about {max(1, round(loads[0]))} s" if loads else "a load"
            if not (pool.handoffs.is_possible(own) and model.trust.believed):
                cost += " and a re-read of the prompt"
            warnings.append(
                f"{plan.label} does not fit in memory beside another profile, so its rule "
                f"{' and '.join(filter(rules.get, rules))} forces a swap, {cost}, whenever a "
                "request crosses it. Without the rule, draftgate swaps only when that pays."
            )
    return warnings


def _collapse_advice(model: ServedModel) -> list[str]:
    depth = model.router.collapses_past(model.command)
    if not depth or model.plans[model.command].baseline:
        return []
    tokens = f"{depth / 1024:.0f}k" if depth >= 1024 else f"{round(depth, -2):.0f}"
    return [f"Your drafter collapses past {tokens} tokens of context."]


def _cache_advice(model: ServedModel) -> list[str]:
    servers = [b.server for b in model.backends.values() if b.server and not b.attached]
    return model.rereads.advice(min(s.prompt_cache.limit for s in servers)) if servers else []


async def _usage(pool: Pool) -> Usage:
    pids = {backend: backend.pid for backend in pool.placement.backends}
    measured = await asyncio.to_thread(lambda: {b: usage(pid) for b, pid in pids.items() if pid})
    # Where a GPU gives no figure by process, the load log's stands in.
    usual = {b: {} if b.degraded else b.footprint.by_device() for b in measured}
    return {b: usual[b] | found for b, found in measured.items()}


def _machine(devices: Devices) -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": devices.processor,
        "memory": devices.host_total,
        "gpus": [
            {
                "name": gpu.name,
                "model": "RPC device" if gpu.peer else gpu.model,
                "memory": gpu.total,
            }
            for gpu in (*devices.gpus, *devices.remote)
        ],
    }


def _in_use(model: ServedModel) -> list[Backend]:
    return [backend for backend in model.backends.values() if not backend.retired]


def _is_down_by_fault(backend: Backend) -> bool:
    return backend.life.is_in_doubt or (backend.state is State.STARTING and backend.life.deaths > 0)


def _state(backend: Backend) -> str:
    return "stopped" if backend.state is State.STOPPING else backend.state.value


def _model(pool: Pool, model: ServedModel, memory: Usage) -> dict[str, Any]:
    launch = model.plans[model.command].launch
    can_hand_off = any(map(pool.handoffs.is_possible, model.backends.values()))
    catalogue = model.searcher.catalogue if model.searcher else None
    return {
        "gain": verdict_of(pool, model).describe(),
        "best_command": model.plain_command(model.best_profile),
        "public_command": launch and public_command(launch),
        "build": model.build,
        "aliases": model.config.aliases,
        "context_length": model.context,
        "waiting": model.waiting,
        "advice": [
            *pool.upgrades.advice(model.name),
            *rule_warnings(pool, model),
            *_cache_advice(model),
            *model.rereads.prefix_changes.advice(),
            *_collapse_advice(model),
            *_search_advice(pool, model),
            *(catalogue.found.advice() if catalogue else ()),
        ],
        "search": _search(pool, model),
        "drafters": catalogue
        and describe_drafters(catalogue.found, catalogue.spare_memory, model.context),
        "handoff": model.trust.state if can_hand_off else "unavailable",
        "rereads": model.rereads.describe(),
        "prefix_changes": model.rereads.prefix_changes.describe(),
        "backends": {
            backend.name: {
                "state": _state(backend),
                "pid": backend.pid,
                "error": backend.drafting.fault or backend.life.last_error,
                "degraded": backend.degraded,
                "device_lines": backend.server.device_lines if backend.server else [],
                "restarts": backend.life.restarts,
                "slots": backend.slots,
                "running": backend.running,
                "memory": memory.get(backend, {}),
                "profiles": backend.profiles,
                "attached": backend.attached,
            }
            for backend in _in_use(model)
        },
        "profiles": {name: _profile(model, name) for name in model.plans},
    }


def verdict_of(pool: Pool, model: ServedModel) -> Verdict:
    return Verdict.of(model, has_idle_work=pool.config.idle_after_of(model.name) is not None)


def _search(pool: Pool, model: ServedModel) -> dict[str, Any] | None:
    searches = model.winner or model.config.search or pool.config.idle_after_of(model.name)
    if not (model.searcher and searches):
        return None
    return model.searcher.describe() | {"next_attempt": pool.next_attempt(model)}


def _search_advice(pool: Pool, model: ServedModel) -> list[str]:
    searcher = model.searcher
    if searcher is None or pool.config.idle_after_of(model.name) is None:
        return [*model.router.advice(), *(searcher.advice() if searcher else ())]
    if searcher.catalogue.launch.logs_prompts:
        return ["Nothing is replayed while prompts are logged, so only `draftgate tune` searches."]
    return searcher.advice()


def _warning(backend: Backend) -> str | None:
    if backend.server and backend.degraded:
        return f"degraded, so nothing is measured: {backend.degraded}"
    return backend.server.warning if backend.server else None


def _profile(model: ServedModel, name: str) -> dict[str, Any]:
    plan, hosts = model.plans[name], [host.backend for host in model.hosts[name]]
    backend = max(hosts, key=lambda b: (b.state is State.READY, b.state is State.STARTING))
    is_guest = backend.name != name and backend.state is State.READY
    return {
        "state": _state(backend),
        "pid": backend.pid,
        "error": None if is_guest else backend.error,
        "warning": _warning(backend),
        "backend": backend.name,
        "baseline": plan.baseline,
        "args": str(
            plan.launch.args.speculative() if plan.launch and plan.parent else plan.config.args
        ),
        "derived_from": plan.parent,
        "speeds": [asdict(row) for row in model.router.speeds(name)],
    }
