"""A report as one HTML file that loads nothing and runs no script."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources
from statistics import geometric_mean

from draftgate import __version__
from draftgate.bench.tune.cells import Cell, is_trusted
from draftgate.bench.tune.grid import depth_label
from draftgate.bench.tune.plots import Plot, Point, figure
from draftgate.bench.tune.report import ModelResult, Report
from draftgate.bench.tune.tables import Table, prefill_by_depth, tables_of
from draftgate.policy.types import Content

COLOURS = 8


def as_html(report: Report) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    sections = "\n".join(part for model in report.models for part in _section(model, report))
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>draftgate tune</title><style>{style}</style>\n{sections}\n"
        f'<p class="quiet">Measured with draftgate tune {__version__}.</p></html>\n'
    )


def _section(model: ModelResult, report: Report) -> Iterator[str]:
    others = [profile.name for profile in model.profiles if profile.name != model.baseline]
    classes = {name: f"c{at % COLOURS}" for at, name in enumerate(others)}
    classes[model.baseline] = "base"
    yield f"<h1>{escape(model.name)}</h1>"
    yield f'<p class="quiet">{escape(report.hardware)}. {report.method} Bars span the runs.</p>'
    yield '<ul class="legend">'
    for profile in model.profiles:
        yield f'<li class="{classes[profile.name]}"><b>{escape(profile.name)}</b> '
        yield f"<code>{escape(profile.args)}</code></li>"
    yield '</ul><div class="plots">'
    cells = [cell for cell in model.cells if cell.decode and is_trusted(cell)]
    top = max((cell.decode_high or 0 for cell in cells if cell.place.is_plain), default=0)
    yield from (figure(plot, classes, top) for plot in _by_depth(cells))
    yield from (figure(plot, classes) for plot in (*_prefill(model), *_by_streams(cells)))
    yield '</div><div class="tables">'
    yield from map(_table, tables_of(model, report.settings.runs))
    yield "</div>"
    for title, lines in (("Choice", model.notes), ("Advice", model.advice)):
        if lines:
            yield f"<h2>{title}</h2><ul>{''.join(f'<li>{escape(n)}</li>' for n in lines)}</ul>"
    if model.command:
        yield f"<p>With no gateway:</p><pre>{escape(model.command)}</pre>"


def _by_depth(cells: Sequence[Cell]) -> Iterator[Plot]:
    plain = [cell for cell in cells if cell.place.is_plain]
    labels = {d: depth_label(d) for d in sorted({cell.place.depth for cell in plain})}
    for turn in ("first", "follow-up"):
        for content in Content:
            lines: dict[str, list[Point]] = {}
            for cell in plain:
                if (cell.place.content, cell.place.turn) == (content, turn):
                    speeds = (cell.decode or 0, cell.decode_low or 0, cell.decode_high or 0)
                    lines.setdefault(cell.profile, []).append(Point(cell.place.depth, *speeds))
            if lines:
                yield Plot(f"Decode tok/s: {content}, {turn} turn", "context", labels, lines)


def _prefill(model: ModelResult) -> Iterator[Plot]:
    speeds = {p.name: prefill_by_depth(model.cells, p.name) for p in model.profiles}
    lines = {n: [Point(d, v, v, v) for d, v in found.items()] for n, found in speeds.items()}
    if depths := sorted({depth for found in speeds.values() for depth in found}):
        yield Plot("Prefill tok/s", "context", {d: depth_label(d) for d in depths}, lines)


def _by_streams(cells: Sequence[Cell]) -> Iterator[Plot]:
    depths = {cell.place.depth for cell in cells if cell.place.streams > 1}
    totals: dict[str, dict[int, list[float]]] = {}
    for cell in cells:
        place = cell.place
        if place.depth in depths and place.turn == "first" and place.temperature is None:
            found = totals.setdefault(cell.profile, {}).setdefault(place.streams, [])
            found.append((cell.decode or 0) * place.streams)
    lines = {
        name: [Point(n, *[geometric_mean(speeds)] * 3) for n, speeds in sorted(found.items())]
        for name, found in totals.items()
    }
    if counts := sorted({count for found in totals.values() for count in found}):
        labels = {count: str(count) for count in counts}
        yield Plot("Decode tok/s, all streams together", "requests at once", labels, lines)


def _table(table: Table) -> str:
    head = "".join(f'<th class="label">{label}</th>' for label in table.labels)
    head += "".join(f"<th>{escape(name)}</th>" for name in table.profiles)
    rows = []
    for row in table.rows:
        cells = [f'<td class="label">{escape(label)}</td>' for label in row.labels]
        for at, text in enumerate(row.figures):
            cells.append(f'<td class="best">{text}</td>' if at == row.best else f"<td>{text}</td>")
        rows.append(f"<tr>{''.join(cells)}</tr>")
    return f"<div><h2>{table.title}</h2><table><tr>{head}</tr>{''.join(rows)}</table></div>"
