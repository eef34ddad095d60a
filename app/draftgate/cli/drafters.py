"""`draftgate drafters`: list a model's drafters, and download one."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from draftgate.cli.options import ModelNames, Words, read_config
from draftgate.cli.remote import Key, Url, every_gateway, find_gateways, serving
from draftgate.config.load import DEFAULT_PATH
from draftgate.config.schema import Config
from draftgate.config.text import printable
from draftgate.drafters import hub
from draftgate.drafters.discovery import binary_needed, find_drafters
from draftgate.drafters.offers import Offer, Offers
from draftgate.drafters.target import Target
from draftgate.engine.args.drafters import TYPES
from draftgate.engine.args.llama_args import shell_join
from draftgate.errors import ConfigError, DraftgateError
from draftgate.memory import read_devices
from draftgate.pool.models.drafters import spare_memory, target_of
from draftgate.pool.models.plan import make_plans

# Each model, with the sentence that says what will measure a new drafter.
Models = dict[str, tuple[Target, str]]

_BY_THE_GATEWAY = "The gateway will measure it in idle time. `draftgate status` shows the result."
_BY_TUNE = "`draftgate tune` measures it, and so does a gateway whose search is on."


def command(
    words: Words = None,
    fetch: Annotated[bool, typer.Option("--fetch", help="Download the likeliest.")] = False,
    pick: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this file, or this OWNER/REPOSITORY.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Answer yes to every question.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
    model: ModelNames = None,
    config_path: Annotated[
        Path | None,
        typer.Option(
            "--config", metavar="FILE", help="Default: the running gateway, or draftgate.yaml."
        ),
    ] = None,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """List the drafters for a model, here and on Hugging Face, and download one."""
    if sum(map(bool, (words, config_path, url))) > 1:
        raise ConfigError("give only one of --config, --url and a llama-server command.")
    if url or (not (words or config_path) and find_gateways()):
        models = _of_gateways(url, api_key, model or [])
    elif words or config_path or DEFAULT_PATH.exists():
        models = _of_config(read_config(words, config_path), model or [])
    else:
        raise ConfigError("no gateway is running. Give a llama-server command, or --config.")
    if not models:
        raise ConfigError("no model can use a drafter: each is attached, or does not generate.")
    results: dict[str, dict[str, Any]] = {}
    for name, (target, measurer) in models.items():
        result = results[name] = {"origins": [], "drafters": [], "fetched": None, "error": None}
        try:
            offers = _list(name, target, pick, result, shows=not as_json)
            if fetch and (offer := _picked(offers, pick) if pick else _likeliest(offers, yes)):
                result["fetched"] = str(_fetch(offer, target, measurer))
            elif not (fetch or as_json) and any(o.remote and o.runs for o in offers.found):
                _say("--fetch downloads the likeliest, and with --pick NAME the one that you name.")
        except DraftgateError as error:
            if fetch or not isinstance(error, hub.Offline):
                result["error"] = str(error)
            _say(f"draftgate: {error}")
    if as_json:
        typer.echo(json.dumps({"models": results}, indent=2))
    # A picked drafter is for one model, so the others do not count.
    failed = [result["error"] for result in results.values()]
    if all(failed) if pick else any(failed):
        raise typer.Exit(1)


def _of_gateways(url: str | None, key: str | None, names: list[str]) -> Models:
    models: Models = {}
    for gateway, name in serving(every_gateway(url, key), names):
        status = gateway.status()["models"][name]
        if drafters := status.get("drafters"):
            measurer = _BY_THE_GATEWAY if status["search"] else _BY_TUNE
            models[name] = Target.from_json(drafters["target"]), measurer
    return models


def _of_config(config: Config, names: list[str]) -> Models:
    models: Models = {}
    devices, config = read_devices(), config.only(names)
    for name, plans in make_plans(config, devices)[0].items():
        first = next((plan for plan in plans.values() if plan.launch), None)
        if first and first.fault:
            raise DraftgateError(first.fault)
        if first and first.launch and first.launch.generates:
            spare = spare_memory(config, plans, devices)
            models[name] = replace(target_of(plans), spare_memory=spare), _BY_TUNE
    return models


def _list(
    name: str, target: Target, pick: str | None, result: dict[str, Any], *, shows: bool
) -> Offers:
    """What is on this machine is shown even where the Hub cannot be asked."""
    if (header := target.header()) is None:
        raise DraftgateError(
            f"The file of {name} cannot be read here: run this where the gateway runs, once the "
            "model has loaded."
        )
    offers = Offers(target, header, pick)
    try:
        with Console(stderr=True).status("Looking on the Hub"):
            offers.look_on_the_hub()
        if not (offers.origins or pick):
            offers.notes.append(
                "The model's file does not say which repository it came from. "
                "--pick OWNER/REPOSITORY looks in one."
            )
    finally:
        rows = [_describe(offer, offers) for offer in offers.ranked()]
        result |= {"origins": offers.origins, "drafters": rows, "notes": offers.notes}
        if shows:
            _show(name, result)
    return offers


def _describe(offer: Offer, offers: Offers) -> dict[str, Any]:
    return {
        "name": offer.name or None,
        "type": offer.drafter.kind,
        "size": offer.size,
        "repository": offer.repository,
        "from_publisher": offers.is_from_the_publisher(offer),
        "on_this_machine": offer.remote is None,
        "runs": offer.runs,
        "needs": None if offer.runs else binary_needed(offer.drafter),
        "has_room": offer.has_room,
    }


def _show(name: str, result: dict[str, Any]) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 1000)
    origins = " and ".join(each for each in result["origins"] if each != name)
    origin = f", from {origins}" if origins else ""
    console.out(printable(f"{name}{origin}{'' if result['drafters'] else ': no drafter found'}"))
    headings = ("type", "size", "runs", "room", "where")
    columns = [Column(each, no_wrap=True) for each in headings]
    table = Table(*columns, Column("name", overflow="fold"), box=None)
    notes = list(result["notes"])
    for row in result["drafters"]:
        kind, owner = row["type"].removeprefix("draft-"), str(row["repository"]).partition("/")[0]
        where = f"{owner} ({'publisher' if row['from_publisher'] else 'third party'})"
        cells = (
            kind,
            _size(row["size"]) if row["name"] else "",
            *("yes" if row[key] else "no" for key in ("runs", "has_room")),
            "this machine" if row["on_this_machine"] else where,
            row["name"] or "in the model's own file",
        )
        table.add_row(*(Text(printable(cell)) for cell in cells))
        notes += [f"{kind} needs {row['needs']}."] * (not row["runs"])
    if table.rows:
        console.print(table)
    for note in dict.fromkeys(notes):
        console.out(printable(note))


def _picked(offers: Offers, pick: str) -> Offer:
    named = [offer for offer in offers.ranked() if offer.remote]
    if not named:
        raise DraftgateError(f"--pick {pick} names no drafter for this model: give a listed name.")
    if len({offer.repository for offer in named}) > 1:
        raise DraftgateError(f"Several repositories have {pick}: give --pick the whole name.")
    return named[0]


def _likeliest(offers: Offers, yes: bool) -> Offer | None:
    """None where it is on this machine. One question is asked at most."""
    refusal = None
    for offer in (each for each in offers.ranked() if each.runs and each.drafter.path):
        if offer.remote is None:
            _say(f"Nothing was fetched: {offer.name} is on this machine.")
            return None
        doubts = ["is not from the model's publisher"] * (not offers.is_from_the_publisher(offer))
        doubts += ["has no room in memory at this context"] * (not offer.has_room)
        doubt = f"{offer.name} {', and '.join(doubts)}"
        if not doubts or yes or (not refusal and _agrees(f"{doubt}. Download it?")):
            return offer
        refusal = refusal or f"{doubt}: to download it, add --yes or name it with --pick."
    raise DraftgateError(refusal or "There is no drafter to fetch that this binary can run.")


def _agrees(question: str) -> bool:
    return sys.stdin.isatty() and typer.confirm(question, err=True)


def _fetch(offer: Offer, target: Target, measurer: str) -> Path:
    assert offer.remote
    title, size = TYPES[offer.drafter.kind].title, _size(offer.size)
    _say(f"Fetching {offer.remote.path}, {title} of {size}, from {offer.repository}.")
    try:
        path = hub.download(offer.remote, target.cache)
    except KeyboardInterrupt:
        raise DraftgateError("The download was interrupted, and was not kept.") from None
    _say(f"It is at {path}")
    tried = [each.path.resolve() for each in find_drafters(target).to_try() if each.path]
    if path.resolve() in tried:
        _say(measurer)
    elif offer.runs:
        flag = shell_join(["-md", str(path)])
        _say(f"The search prefers another of its type. To use this one, add {flag}")
    return path


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{max(size / 2**20, 1):.0f} MiB"


def _say(text: str) -> None:
    typer.echo(printable(text), err=True)
