"""A whole sweep: resume, measure, seed the router, and write the report."""

import asyncio
import signal
import tempfile
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from pathlib import Path

from draftgate.bench.tune.formats import as_csv, as_json, as_markdown
from draftgate.bench.tune.grid import Settings
from draftgate.bench.tune.page import as_html
from draftgate.bench.tune.progress import Progress
from draftgate.bench.tune.report import Report, describe_hardware, model_result
from draftgate.bench.tune.samples import Journal
from draftgate.bench.tune.seeding import seed_store
from draftgate.bench.tune.sweep import Subject, Sweep
from draftgate.bench.tune.variants import with_draft_lengths
from draftgate.config.schema import Config
from draftgate.errors import ConfigError, DraftgateError
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.models.plan import digest
from draftgate.prompts.filler import Filler

FORMATS = {"html": as_html, "md": as_markdown, "csv": as_csv, "json": as_json}


async def tune(config: Config, settings: Settings, progress: Progress) -> Report:
    """Ctrl-C and SIGTERM end the measuring, and what there is so far is still reported."""
    filler = await asyncio.to_thread(Filler.load, settings.filler)
    async with Workspace.open(with_draft_lengths(config, settings.draft_lengths), "tune") as space:
        journal = Journal(config.state_dir / "tune" / "journal.jsonl")
        await asyncio.to_thread(journal.load, time.time())
        prompts = digest(settings.tokens, filler.prose if settings.filler else None)
        models = [_subjects(space, config, model, prompts) for model in config.models]
        subjects = [subject for model in models for subject in model]
        keys = [subject.key for subject in subjects]
        await asyncio.to_thread(journal.forget, keys if settings.fresh else [])
        for subject in subjects:
            subject.runs = [run for run in journal.of(subject.key) if settings.asks_for(run.step)]
        if earlier := sum(len(subject.runs) for subject in subjects):
            progress.say(f"Resuming after {earlier} runs. --fresh starts again.")

        sweep = Sweep(space, subjects, settings, filler, journal, progress)
        interrupted = await until_stopped(sweep.run())
        complete = all(map(sweep.is_finished, subjects))
        seeded = settings.seed and any(subject.runs for subject in subjects)
        if seeded:
            for model in models:
                seed_store(space.store, model)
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


async def until_stopped(work: Awaitable[None]) -> bool:
    """Whether it was interrupted. asyncio.run turns Ctrl-C into a cancellation."""
    task = asyncio.current_task()
    assert task
    with suppress(NotImplementedError, RuntimeError):  # Windows, or not the main thread
        for name in ("SIGTERM", "SIGHUP"):
            if (number := getattr(signal, name, None)) and signal.getsignal(
                number
            ) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await work
    except asyncio.CancelledError:
        task.uncancel()
        return True
    return False


def prepare_folder(folder: Path) -> None:
    """Before measuring, so that an hour's results do not end with nowhere to go."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}. Change --out.") from None


def write_report(report: Report, folder: Path) -> None:
    for suffix, render in FORMATS.items():
        path = folder / f"tune.{suffix}"
        try:
            path.write_text(render(report), encoding="utf-8", errors="replace")
        except OSError as error:
            raise DraftgateError(f"cannot write {path}: {error.strerror}. Change --out.") from None
