"""`tune` as the gateway's own search: in a pool of its own, or in the gateway that is running."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import httpx
import orjson
from pydantic import TypeAdapter

from draftgate import clock, loose
from draftgate.api.replay import Replayed
from draftgate.api.routes.control import SEARCH
from draftgate.bench.tune.findings import search_result
from draftgate.bench.tune.grid import Settings
from draftgate.bench.tune.progress import Progress
from draftgate.bench.tune.report import Report, describe_hardware
from draftgate.bench.tune.session import until_stopped
from draftgate.config.schema import Config, ModelConfig
from draftgate.errors import DraftgateError
from draftgate.idle.on_demand import LONGEST_SEARCH, Outcome, TuneRequest, TuneRun, tune_run_for
from draftgate.idle.worker import IdleWork
from draftgate.memory import read_devices
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.models.plan import make_plans
from draftgate.pool.pool import Pool
from draftgate.state.lock import RunningGateway, running_gateways
from draftgate.telemetry.metrics import Metrics

_OUTCOME = TypeAdapter(Outcome)


def can_search(config: Config) -> bool:
    """An attached server is only ever swept."""
    launched = {model for model, _ in config.launched()}
    return launched == config.models.keys()


def search(config: Config, settings: Settings, tokens: int | None, progress: Progress) -> Report:
    request, gateways = _request(settings, tokens), running_gateways(config.state_dir)
    if gateways:
        _refuse_no_seed(settings, gateways[0].url)
        interrupted = False
        outcomes = _search_in_one_of(gateways, _requests_for(config, request), progress)
    else:
        outcomes, interrupted = asyncio.run(
            _search_here(config, request, progress, seed=settings.seed)
        )
    return _report(outcomes, config.models, settings, interrupted=interrupted)


def search_served(
    url: str, key: str, names: list[str], settings: Settings, tokens: int | None, progress: Progress
) -> Report:
    """For models that are known only by their names in a running gateway."""
    _refuse_no_seed(settings, url)
    requests = [replace(_request(settings, tokens), model=name) for name in names]
    outcomes = _search_through(url, key, requests, progress)
    return _report(outcomes, {}, settings, interrupted=False)


def _request(settings: Settings, tokens: int | None) -> TuneRequest:
    return TuneRequest(
        budget=min(settings.budget, LONGEST_SEARCH), tokens=tokens, fresh=settings.fresh
    )


def _refuse_no_seed(settings: Settings, url: str) -> None:
    if not settings.seed:
        raise DraftgateError(f"--no-seed cannot hold in the gateway at {url}. Stop that first.")


def _report(
    outcomes: Sequence[Outcome],
    models: Mapping[str, ModelConfig],
    settings: Settings,
    *,
    interrupted: bool,
) -> Report:
    results = [search_result(outcome, models.get(outcome.model)) for outcome in outcomes]
    complete = not interrupted and all(outcome.complete for outcome in outcomes)
    seeded = settings.seed and any(result.cells for result in results)
    return Report(
        describe_hardware(read_devices()), settings, results, complete, interrupted, seeded
    )


async def _search_here(
    config: Config, request: TuneRequest, progress: Progress, *, seed: bool
) -> tuple[list[Outcome], bool]:
    """The outcomes so far, and whether it was interrupted."""
    async with Workspace.open(_searching(config), "tune") as workspace:
        if not seed:
            workspace.store.keep_unchanged()
        pool = Pool(workspace, Metrics())
        idle = IdleWork(pool, Replayed.of_chat)
        await pool.start()
        runs: list[TuneRun] = []

        async def each_model() -> None:
            end = clock.now() + request.budget
            progress.doing("loading")
            await pool.wait_for_first_loads()
            names = [name for name, model in pool.models.items() if model.searcher]
            for done, name in enumerate(names):
                share = (end - clock.now()) / (len(names) - done)
                progress.doing(name)
                runs.append(
                    tune_run_for(pool, replace(request, model=name, budget=share), progress.say)
                )
                await idle.search_now(runs[-1])

        running = [asyncio.create_task(part.run()) for part in (pool, idle)]
        try:
            interrupted = await until_stopped(each_model())
        finally:
            for task in running:
                task.cancel()
            await asyncio.wait(running)
        await pool.save()
        return [run.outcome() for run in runs], interrupted


def _searching(config: Config) -> Config:
    """Only a `search: false` that is written keeps `tune` to the config's own profiles."""
    models = {
        name: model.model_copy(
            update={"search": model.search or "search" not in model.model_fields_set}
        )
        for name, model in config.models.items()
    }
    return config.model_copy(update={"models": models, "idle_after": None})


def _requests_for(config: Config, request: TuneRequest) -> list[TuneRequest]:
    """By what the models run, since a command that is typed again may name them otherwise."""
    plans = make_plans(config, read_devices())[0].values()
    firsts = (next(plan for plan in each.values() if plan.launch) for each in plans)
    return [replace(request, key=p.key) for p in firsts if p.launch and p.launch.generates]


class _NotThisGateway(DraftgateError):
    pass


def _search_in_one_of(
    gateways: Sequence[RunningGateway], requests: Sequence[TuneRequest], progress: Progress
) -> list[Outcome]:
    for gateway in gateways[:-1]:
        with suppress(_NotThisGateway):
            return _search_through(gateway.url, gateway.key, requests, progress)
    return _search_through(gateways[-1].url, gateways[-1].key, requests, progress)


def _search_through(
    url: str, key: str | None, requests: Sequence[TuneRequest], progress: Progress
) -> list[Outcome]:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    outcomes, refusals = [], []
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as client:
            for request in requests:
                share = replace(request, budget=request.budget / len(requests))
                try:
                    outcomes.append(_follow(client, share, progress))
                except _NotThisGateway as refusal:
                    if request.key:
                        raise
                    refusals.append(refusal)  # an attached or an embedding model
    except (httpx.HTTPError, ValueError):
        raise DraftgateError(f"the gateway at {url} stopped answering. Tune again.") from None
    except KeyboardInterrupt:
        raise DraftgateError("interrupted. Run the same command again to resume.") from None
    if refusals and not outcomes:
        raise refusals[0]
    return outcomes


def _follow(client: httpx.Client, request: TuneRequest, progress: Progress) -> Outcome:
    with client.stream("POST", SEARCH, content=orjson.dumps(request)) as reply:
        if reply.status_code == httpx.codes.UNAUTHORIZED:
            raise _NotThisGateway("the gateway asks for its key. Set DRAFTGATE_API_KEYS.")
        if reply.is_success:
            url = str(client.base_url).rstrip("/")
            progress.say(f"Searching in the gateway at {url}, whenever it has no request.")
        for line in map(loose.mapping, map(orjson.loads, reply.iter_lines())):
            if "outcome" in line:
                return _OUTCOME.validate_python(line["outcome"])
            if "error" in line:
                fault = _NotThisGateway if reply.is_client_error else DraftgateError
                raise fault(loose.text(loose.mapping(line["error"]).get("message")))
            progress.say(loose.text(line.get("progress")))
    raise ValueError("there was no outcome")
