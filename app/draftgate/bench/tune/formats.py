"""A report as JSON, CSV, Markdown and terminal output, and the folder that it is written to."""

import csv
import io
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from draftgate import __version__
from draftgate.bench.tune.cells import Cell
from draftgate.bench.tune.page import as_html
from draftgate.bench.tune.report import Report
from draftgate.bench.tune.tables import Table, tables_of
from draftgate.errors import ConfigError, DraftgateError

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~#@$]")


def as_json(report: Report) -> str:
    models = {
        model.name: {
            "baseline": model.baseline,
            "profiles": {
                p.name: {"args": p.args, "load_seconds": _round(p.load_seconds), "error": p.error}
                for p in model.profiles
            },
            "cells": list(map(_fields, model.cells)),
            "advice": model.advice,
            "notes": model.notes,
            "best_profile": model.best_profile,
            "command": model.command,
            "search": model.search,
        }
        for model in report.models
    }
    whole = {
        "version": __version__,
        "hardware": report.hardware,
        "tokens": report.settings.tokens,
        "runs": report.settings.runs,
        "complete": report.complete,
        "seeded": report.seeded,
        "models": models,
    }
    return json.dumps(whole, indent=2) + "\n"


def as_csv(report: Report) -> str:
    rows = [{"model": m.name, **_fields(cell)} for m in report.models for cell in m.cells]
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows([list(rows[0])] if rows else [])
    writer.writerows(map(_inert, row.values()) for row in rows)
    return output.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value


def _fields(cell: Cell) -> dict[str, Any]:
    return {
        "profile": cell.profile,
        "context": cell.place.depth,
        "content": cell.place.content.value,
        "turn": cell.place.turn,
        "concurrency": cell.place.streams,
        "temperature": cell.place.temperature,
        "runs": cell.runs,
        "prompt_tokens": cell.prompt_tokens,
        "generated_tokens": cell.generated_tokens,
        "tokens_per_second": _round(cell.decode),
        "tokens_per_second_low": _round(cell.decode_low),
        "tokens_per_second_high": _round(cell.decode_high),
        "prefill_tokens_per_second": _round(cell.prefill),
        "acceptance": _round(cell.acceptance),
        "flaw": cell.flaw,
    }


def _round(value: float | None) -> float | None:
    return None if value is None else round(value, 3)


def as_markdown(report: Report) -> str:
    blocks = []
    for model in report.models:
        blocks += [f"## {_escaped(model.name)}", f"{_escaped(report.hardware)}. {report.method}"]
        blocks += ["\n".join(_escaped(f"- {p.name}: {p.args}") for p in model.profiles if p.args)]
        for table in tables_of(model, report.settings.runs):
            blocks += [f"### {table.title}", _markdown_table(table)]
        for title, lines in (("Choice", model.notes), ("Advice", model.advice)):
            if lines:
                blocks += [f"### {title}", "\n".join(f"- {_escaped(line)}" for line in lines)]
        if model.command:
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", model.command))])
            blocks += ["With no gateway:", f"{fence}\n{model.command}\n{fence}"]
    blocks.append(f"Measured with draftgate tune {__version__}.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_table(table: Table) -> str:
    lines = [
        [*table.labels, *map(_escaped, table.profiles)],
        ["---"] * len(table.labels) + ["--:"] * len(table.profiles),
    ]
    for row in table.rows:
        figures = [f"**{text}**" if at == row.best else text for at, text in enumerate(row.figures)]
        lines.append([*map(_escaped, row.labels), *figures])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def print_report(report: Report, console: Console) -> None:
    for model in report.models:
        console.print(Text(f"\n{model.name}", "bold"), Text(f"on {report.hardware}"))
        console.print(Text(report.method, "dim"))
        for table in tables_of(model, report.settings.runs):
            console.print(_rich_table(table))
        console.print()
        for note in model.notes:
            console.print(Text(note, "yellow"), soft_wrap=True)
        for line in model.advice:
            console.print(Text(line, "bold"), soft_wrap=True)
        if model.command:
            console.print(Text(f"\nWith no gateway:\n  {model.command}"), soft_wrap=True)


def _rich_table(table: Table) -> RichTable:
    drawn = RichTable(
        title=f"\n{table.title}", title_justify="left", box=box.SIMPLE_HEAD, show_edge=False
    )
    drawn.min_width = len(table.title)
    for label in table.labels:
        drawn.add_column(label, no_wrap=True)
    for name in table.profiles:
        drawn.add_column(Text(name), justify="right", overflow="fold")
    for row in table.rows:
        styles = ["bold green" if at == row.best else "" for at in range(len(row.figures))]
        drawn.add_row(*map(Text, row.labels), *map(Text, row.figures, styles))
    return drawn


def prepare_folder(folder: Path) -> None:
    """Before measuring, so that an hour's results do not end with nowhere to go."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}. Change --out.") from None


def write_report(report: Report, folder: Path) -> None:
    formats = {"html": as_html, "md": as_markdown, "csv": as_csv, "json": as_json}
    for suffix, render in formats.items():
        path = folder / f"tune.{suffix}"
        try:
            path.write_text(render(report), encoding="utf-8", errors="replace")
        except OSError as error:
            raise DraftgateError(f"cannot write {path}: {error.strerror}. Change --out.") from None
