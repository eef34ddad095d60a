"""`draftgate status`: what a running gateway has learned."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from draftgate.cli.remote import Key, Remote, Url
from draftgate.errors import DraftgateError

STATE_STYLES = {"ready": "green", "starting": "yellow", "failed": "red"}
# An error line is a backend's output, and must not steer the terminal.
NO_CONTROLS = dict.fromkeys([*range(10), *range(11, 32), *range(127, 160)], " ")


def command(
    url: Url = None,
    api_key: Key = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Show what a running gateway has learned."""
    gateway = Remote(url, api_key)
    status = gateway.status()
    if as_json:
        typer.echo(json.dumps(status, indent=2))
        return
    try:
        parts = list(_report(status))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DraftgateError(
            f"cannot read the status from {gateway.address}, which may be another version's. "
            "--json prints it as it is."
        ) from error
    console = Console()
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


def _text(value: object, style: str = "") -> Text:
    return Text(str(value).translate(NO_CONTROLS), style)


def _report(status: dict[str, Any]) -> Iterator[RenderableType]:
    for index, (name, model) in enumerate(status["models"].items()):
        if index:
            yield ""
        waiting = f"  {model['waiting']} waiting" if model["waiting"] else ""
        build = _text(f"  {model['build']}" if model.get("build") else "", "dim")
        yield Text.assemble(_text(name, "bold"), build, waiting)
        if gain := model.get("gain"):
            yield _text(gain["verdict"], "bold")
        yield from _profile_lines(model)
        yield from _reread_lines(model.get("rereads", {}))
        for change in model.get("prefix_changes", [])[:3]:
            yield _text(f"  {change['summary']}")
        yield _speed_table(model["profiles"])
        yield from _search_lines(model.get("search"))
        for advice in model["advice"]:
            yield _text(advice, "yellow")
        if best := model.get("best_command"):
            yield _text(f"The best plain command so far:\n  {best}")


def _reread_lines(rereads: dict[str, Any]) -> Iterator[Text]:
    totals = [
        f"{cause.replace('_', ' ')} {total['count']} in {total['seconds']:.1f} s"
        for cause, total in rereads.items()
        if total["count"]
    ]
    if totals:
        yield _text(f"Large prompt reads: {', '.join(totals)}.")


def _profile_lines(model: dict[str, Any]) -> Iterator[Text]:
    width = max(map(len, model["profiles"]), default=0)
    for name, profile in model["profiles"].items():
        memory = model["backends"].get(profile["backend"], {}).get("memory", {})
        sizes = ", ".join(f"{size / 2**30:.1f} GiB {device}" for device, size in memory.items())
        parts = [
            _text(f"  {name:<{width}}"),
            _text(profile["state"], STATE_STYLES.get(profile["state"], "dim")),
            _text(sizes),
            _text(profile["error"] or "", "red"),
            _text(profile["warning"] or "", "yellow"),
        ]
        yield Text("  ").join(part for part in parts if part)


def _search_lines(search: dict[str, Any] | None) -> Iterator[Text]:
    if not search:
        return
    ratios = [f"{m['profile']} {m['ratio']:.2f}x" for m in search["measured"] if m["ratio"]]
    if ratios:
        yield _text(
            f"Search: {search['winner']} won. Against {search['command']}: {', '.join(ratios)}."
        )
    for dropped in search["dropped"]:
        yield _text(f"Dropped: {dropped['profile']}, as {dropped['reason']}.")
    if search["upcoming"]:
        yield _text(f"To be measured when idle: {', '.join(search['upcoming'])}.")
    if attempt := search.get("next_attempt"):
        yield _text(f"Next idle work: in {attempt['seconds']:,} s, as {attempt['why']}.")


def _speed_table(profiles: dict[str, Any]) -> RenderableType:
    rows = [(row, name) for name, profile in profiles.items() for row in profile["speeds"]]
    if not rows:
        return Text("No speeds yet: they are learned from requests, or by `draftgate tune`.")
    off = {
        (row["context"], row["turn"]): row["tokens_per_second"]
        for row, name in rows
        if profiles[name]["baseline"]
    }
    table = Table(box=box.SIMPLE, padding=(0, 1, 0, 0))
    for heading in ("context", "turn"):
        table.add_column(heading, no_wrap=True)
    table.add_column("profile", overflow="fold")
    for heading in ("requests", "tok/s", "vs off", "accepted", "prefill"):
        table.add_column(heading, justify="right", no_wrap=True)
    rows.sort(key=lambda pair: (pair[0]["context"], pair[0]["turn"], -pair[0]["tokens_per_second"]))
    for row, name in rows:
        speed, baseline = row["tokens_per_second"], off.get((row["context"], row["turn"]))
        table.add_row(
            _text(row["context"]),
            _text(row["turn"]),
            _text(name),
            _text(row["requests"]),
            f"{speed:.1f}",
            f"{speed / baseline:.2f}x" if baseline and not profiles[name]["baseline"] else "-",
            _number(row["acceptance"], ".0%"),
            _number(row["prefill_tokens_per_second"], ".0f"),
        )
    return table


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
