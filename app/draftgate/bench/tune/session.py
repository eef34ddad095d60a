"""A whole sweep: resume, measure, and seed the router."""

import asyncio
import signal
from collections.abc import Awaitable, Sequence
from contextlib import suppress

from draftgate import clock
from draftgate.bench.tune.cells import is_trusted
from draftgate.bench.tune.grid import Settings
from draftgate.bench.tune.progress import Progress
from draftgate.bench.tune.report import Report, describe_hardware, model_result
from draftgate.bench.tune.samples import Journal
from draftgate.bench.tune.sweep import Subject, Sweep
from draftgate.bench.tune.variants import with_draft_lengths
from draftgate.config.schema import Config
from draftgate.policy.types import Situation
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.models.plan import digest
from draftgate.pool.models.stored import restore_router, store_router
from draftgate.prompts.filler import Filler
from draftgate.state.store import Store


async def tune(config: Config, settings: Settings, progress: Progress) -> Report:
    """Ctrl-C and SIGTERM end the measuring, and what there is so far is still reported."""
    filler = await asyncio.to_thread(Filler.load, settings.filler)
    async with Workspace.open(with_draft_lengths(config, settings.draft_lengths), "tune") as space:
        journal = Journal(config.state_dir / "tune" / "journal.jsonl")
        await asyncio.to_thread(journal.load, clock.unix_time())
        prompts = digest(settings.tokens, filler.prose if settings.filler else None)
        models = [_subjects(space, config, model, prompts) for model in config.models]
        subjects = [subject for model in models for subject in model]
        keys = [subject.key for subject in subjects]
        await asyncio.to_thread(journal.forget, keys if settings.fresh else [])
        for subject in subjects:
            own = (run for run in journal.runs if run.key == subject.key)
            subject.runs = [run for run in own if settings.asks_for(run.step)]
        if earlier := sum(len(subject.runs) for subject in subjects):
            progress.say(f"Resuming after {earlier} runs. --fresh starts again.")

        sweep = Sweep(space, subjects, settings, filler, journal, progress)
        interrupted = await until_stopped(sweep.run())
        complete = all(map(sweep.is_finished, subjects))
        seeded = settings.seed and any(subject.runs for subject in subjects)
        if seeded:
            for model in models:
                _seed_store(space.store, model)
            await space.save()
        # With a profile still to mend, the next tune need not measure the others again.
        is_over = complete and not any(subject.error for subject in subjects)
        await asyncio.to_thread(journal.forget, keys if is_over else [])
        results = [model_result(model) for model in models]
        hardware = describe_hardware(space.devices) if config.launched() else "attached servers"
        return Report(hardware, settings, results, complete, interrupted, seeded)


def _subjects(space: Workspace, config: Config, model: str, prompts: str) -> Sequence[Subject]:
    written = config.models[model].profiles
    plans = sorted(
        space.plans[model].values(), key=lambda p: (not p.baseline, p.name not in written)
    )
    return [Subject(p, digest(model, p.key, prompts), p.name not in written, []) for p in plans]


def _seed_store(store: Store, subjects: Sequence[Subject]) -> None:
    """Adds one model's new runs to the speeds that a gateway starts from."""
    model = subjects[0].plan.model
    subjects = [subject for subject in subjects if not subject.trial]
    plans = {subject.plan.name: subject.plan for subject in subjects}
    router = restore_router(store, model, plans)
    conversation = 0
    for subject in subjects:
        plan = subject.plan
        if subject.load_seconds:
            router.observe_load(plan.name, subject.load_seconds)
        for run in (run for run in subject.runs if not run.seeded):
            conversation += 1
            for sample in filter(is_trusted, run.samples):
                seen = sample.observation
                situation = Situation(
                    conversation,
                    context=seen.prompt_tokens + seen.cached_tokens,
                    turn=int(sample.turn == "follow-up"),
                    content=run.step.content,
                    temperature=run.step.temperature,
                )
                router.seed(plan.name, situation, seen)
            run.seeded = True
    store_router(store, model, plans, router)


async def until_stopped(work: Awaitable[None]) -> bool:
    """Whether it was interrupted. asyncio.run turns Ctrl-C into a cancellation."""
    task = asyncio.current_task()
    assert task
    with suppress(NotImplementedError, RuntimeError):  # Windows, or not the main thread
        for name in ("SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await work
    except asyncio.CancelledError:
        task.uncancel()
        return True
    return False
