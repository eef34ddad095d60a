"""`draftgate tune`."""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.console import Console

from draftgate.bench.tune.formats import as_json, prepare_folder, print_report, write_report
from draftgate.bench.tune.grid import CONTENTS, Settings
from draftgate.bench.tune.progress import Progress
from draftgate.bench.tune.report import Report
from draftgate.bench.tune.searching import can_search, search, search_served
from draftgate.bench.tune.session import tune
from draftgate.cli.options import ModelNames, Words, read_config
from draftgate.cli.remote import Key, Remote, Url, find_gateways, serving, usual_state_dir
from draftgate.config.load import DEFAULT_PATH
from draftgate.config.schema import Config
from draftgate.config.values import parse_context, parse_seconds
from draftgate.errors import ConfigError, DraftgateError
from draftgate.policy.types import Content

T = TypeVar("T")
Listed = list[str] | None


def _list(flag: str, example: str, text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(flag, metavar=example, help=text)
    return option


def command(
    words: Words = None,
    config_path: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help="The config; draftgate.yaml by default."),
    ] = None,
    as_data: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    budget: Annotated[str, typer.Option(metavar="TIME", help="Stop after this long.")] = "20m",
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The reports' folder; state_dir/tune by default."),
    ] = None,
    model: ModelNames = None,
    depth: Annotated[
        Listed, _list("--depth", "2k,8k", "Depths of context; by default 2k, doubling.")
    ] = None,
    max_depth: Annotated[str | None, typer.Option(metavar="32k", help="No deeper.")] = None,
    content: Annotated[Listed, _list("--content", "prose,code,edit", "Kinds of answer.")] = None,
    concurrency: Annotated[
        Listed, _list("--concurrency", "1,4", "Requests at once; by default up to the slots.")
    ] = None,
    temperature: Annotated[
        Listed, _list("--temperature", "0,1", "Also measure at these temperatures.")
    ] = None,
    draft_length: Annotated[
        Listed, _list("--draft-length", "4,8", "Also try each drafter with these lengths.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", min=8, max=8192, help="Length of each answer.")
    ] = None,
    runs: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=25, help="Runs of each cell; 3.")
    ] = None,
    sweep: Annotated[
        bool,
        typer.Option(
            "--sweep",
            help="Measure the profiles across a grid, as any option of that grid implies.",
        ),
    ] = False,
    filler: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Fill the context from this text file.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume.")] = False,
    seed: Annotated[bool, typer.Option(help="Give the results to the router.")] = True,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """Search for the fastest speculative config, and print its command."""
    settings = Settings(
        depths=_parsed("--depth", depth, parse_context),
        max_depth=None if max_depth is None else _one("--max-depth", max_depth, parse_context),
        contents=_parsed("--content", content, _content) or CONTENTS,
        concurrency=_parsed("--concurrency", concurrency, _count),
        temperatures=_parsed("--temperature", temperature, _temperature),
        draft_lengths=_parsed("--draft-length", draft_length, _count),
        tokens=tokens or Settings().tokens,
        runs=runs or Settings().runs,
        budget=_one("--budget", budget, _budget),
        filler=filler,
        fresh=fresh,
        seed=seed,
    )
    of_the_grid = (depth, max_depth, content, concurrency, temperature, draft_length, runs, filler)
    sweeps = sweep or any(of_the_grid)
    is_described = bool(words or config_path)
    if url and (is_described or sweeps):
        raise ConfigError(
            "--url searches what that gateway serves. Give no command, config or grid."
        )
    needs_a_gateway = not (is_described or sweeps or DEFAULT_PATH.exists())
    if url or (needs_a_gateway and find_gateways()):
        gateway, state_dir = Remote(url, api_key), usual_state_dir()
        names = [name for _, name in serving([gateway], model or [])]
        work = partial(search_served, gateway.url, gateway.key, names, settings, tokens)
    else:
        config = read_config(words, config_path).only(model or [])
        state_dir, work = config.state_dir, partial(_measure, config, settings, tokens, sweeps)
    if out:
        prepare_folder(out)
    with Progress(Console(stderr=True)) as progress:
        report = work(progress)
    if as_data:
        typer.echo(as_json(report), nl=False)
    else:
        print_report(report, Console(width=None if sys.stdout.isatty() else 200))
    _conclude(report, out or state_dir / "tune", progress)


def _measure(
    config: Config, settings: Settings, tokens: int | None, sweeps: bool, progress: Progress
) -> Report:
    for notice in config.notices:
        progress.say(notice)
    if sweeps or not can_search(config):
        return asyncio.run(tune(config, settings, progress))
    return search(config, settings, tokens, progress)


def _conclude(report: Report, folder: Path, progress: Progress) -> None:
    # A search has cells as soon as anything has run, and a winner once two have been compared.
    if not any(m.cells and (m.best_profile or not m.search) for m in report.models):
        if report.interrupted:
            raise DraftgateError("interrupted before anything was measured.")
        fix = "`draftgate doctor --start` may say why" if report.complete else "Raise --budget"
        raise DraftgateError(f"nothing was measured. {fix}.")
    prepare_folder(folder)
    write_report(report, folder)
    progress.say(f"\nThe report is {folder / 'tune.html'}, with .md, .csv and .json beside it.")
    if report.seeded:
        progress.say("A gateway with this command or config, and this state_dir, starts from it.")
    if report.interrupted:
        raise DraftgateError("interrupted. Run the same command again to resume.")
    if not report.complete:
        progress.say("The time budget ran out. Run the same command again to measure the rest.")


def _parsed(flag: str, given: Listed, parse: Callable[[str], T]) -> tuple[T, ...]:
    items = (item for text in given or () for item in text.replace(",", " ").split())
    return tuple(dict.fromkeys(_one(flag, item, parse) for item in items))


def _one(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise ConfigError(f"{flag} {text}: {error}.") from None


def _content(text: str) -> Content:
    if text.lower() not in CONTENTS:
        raise ValueError("expected prose, code or edit")
    return Content(text.lower())


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 5 and 1 <= int(text) <= 1024):
        raise ValueError("expected a whole number from 1 to 1024")
    return int(text)


def _temperature(text: str) -> float:
    if not (text.replace(".", "", 1).isdecimal() and float(text) <= 5):
        raise ValueError("expected a number from 0 to 5")
    return float(text)


def _budget(text: str) -> float:
    if not (seconds := parse_seconds(text)):
        raise ValueError("expected some time, such as 10m")
    return seconds
