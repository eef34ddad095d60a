"""Writes dashboards/draftgate.json with Grafana's SDK. Run it after changing a panel."""

import json
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import (
    barchart,
    common,
    dashboard,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as shared
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

TARGET = Path(__file__).parent / "dashboards" / "draftgate.json"
SOURCE = shared.DataSourceRef("prometheus", "${datasource}")
MODEL = 'model="$model"'
PROFILE = f'{MODEL}, profile=~"$profile"'
SPEED = "suffix:tok/s"
# Counters move when a request ends, so a shorter window would be mostly gaps.
RECENT = "5m"
RANGE = "$__range"
STEP = "$__interval"


def total(counter: str, window: str, by: str = "", where: str = PROFILE) -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(increase(draftgate_{counter}_total{{{where}}}[{window}]))"


def ratio(top: str, bottom: str) -> str:
    """Where nothing happened there is no value, rather than NaN."""
    return f"{top} / ({bottom} > 0)"


def speed(window: str, by: str = "") -> str:
    return ratio(total("decode_tokens", window, by), total("decode_seconds", window, by))


def acceptance(window: str, by: str) -> str:
    return ratio(total("draft_accepted_tokens", window, by), total("draft_tokens", window, by))


def quantile(share: float, histogram: str) -> str:
    buckets = f"sum by (le, profile) (rate(draftgate_{histogram}_bucket{{{PROFILE}}}[{RECENT}]))"
    return f"histogram_quantile({share}, {buckets}) >= 0"


def query(expression: str, name: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(name).expr(expression)


def described(panel: Any, title: str, unit: str, description: str) -> Any:
    return panel.title(title).unit(unit).description(description).datasource(SOURCE)


def colours(base: str, *steps: tuple[float, str]) -> dashboard.ThresholdsConfig:
    thresholds = [model.Threshold(value, colour) for value, colour in [(None, base), *steps]]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def with_legend(panel: Any) -> Any:
    legend = common.VizLegendOptions().show_legend(True).placement(shared.LegendPlacement.BOTTOM)
    return (
        panel.legend(legend.display_mode(shared.LegendDisplayMode.LIST))
        .tooltip(common.VizTooltipOptions().mode(shared.TooltipDisplayMode.MULTI))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
        .height(8)
        .span(12)
        .min(0)
    )


def figure(title: str, unit: str, description: str, expression: str) -> Any:
    return (
        described(stat.Panel(), title, unit, description)
        .with_target(query(expression).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(shared.BigValueGraphMode.NONE)
        .thresholds(colours("text"))
        .no_value("No requests")
        .height(4)
        .span(6)
    )


def bars(title: str, unit: str, description: str, expression: str, across: str) -> Any:
    """A group of bars for each value of the label `across`, with a bar for each profile."""

    def as_type(kind: str) -> tuple[str, dict[str, Any]]:
        conversions = [{"targetField": across, "destinationType": kind}]
        return "convertFieldType", {"conversions": conversions}

    order: tuple[str, dict[str, Any]] = ("sortBy", {"sort": [{"field": across}]})
    # Labels are text, and as text 16384 sorts before 512.
    steps = [as_type("number"), order, as_type("string")] if across == "context" else [order]
    matrix = {"rowField": across, "columnField": "profile", "valueField": "Value"}
    steps.append(("groupingToMatrix", {**matrix, "emptyValue": "null"}))
    return (
        with_legend(described(barchart.Panel(), title, unit, description))
        .with_target(query(expression).instant().format(PromQueryFormat.TABLE))
        .transformations(
            [model.DataTransformerConfig(id_val=name, options=options) for name, options in steps]
        )
        .orientation(shared.VizOrientation.VERTICAL)
    )


def lines(title: str, unit: str, description: str, series: dict[str, str]) -> Any:
    panel = with_legend(described(timeseries.Panel(), title, unit, description))
    for name, (legend, expression) in zip("ABCD", series.items(), strict=False):
        panel.with_target(query(expression, name).range().legend_format(legend))
    return panel


def events(title: str, description: str, series: dict[str, str]) -> Any:
    return (
        lines(title, "short", description, series)
        .interval("1m")
        .draw_style(shared.GraphDrawStyle.BARS)
        .fill_opacity(80)
        .stacking(common.StackingConfig().mode(shared.StackingMode.NORMAL))
    )


def times(title: str, description: str, expression: str) -> Any:
    steps = colours("red", (0.97, "text"), (1.03, "green"))
    return figure(title, "suffix:×", description, expression).decimals(2).thresholds(steps)


def verdict_row() -> list[Any]:
    served = total("served_seconds", RANGE, where=MODEL)
    command, off = (
        total("reference_seconds", RANGE, where=f'{MODEL}, against="{against}"')
        for against in ("command", "off")
    )
    return [
        times(
            "Times your command",
            "The time that the requests in the range would have taken on your own command, over "
            "the time they took, with every wait that the gateway caused. A request counts once "
            "it has been audited. The status gives the interval.",
            ratio(command, served),
        ),
        figure(
            "Time saved",
            "s",
            "The same two times, as a difference. Below zero, the gateway has cost time.",
            f"{command} - ({served} > 0)",
        ).decimals(1),
        times(
            "Times off",
            "The winner against speculation off, in replays. It is 1 until the two have been "
            "replayed side by side.",
            ratio(off, served),
        ),
        figure(
            "Time lost to re-reads",
            "s",
            "Large reads of a prompt that had been read before: after a swap or an eviction, or "
            "as the client changed the prefix.",
            total("reread_seconds", RANGE, where=f'{MODEL}, cause!="new"'),
        ).decimals(1),
    ]


def top_row() -> list[Any]:
    healthy = model.ValueMap({"0": model.ValueMappingResult("Healthy", "green")})
    failed = model.RangeMap(
        model.DashboardRangeMapOptions(1, None, model.ValueMappingResult("Backend failed", "red"))
    )
    return [
        figure(
            "Speed now",
            SPEED,
            "Tokens generated per second of decoding, in requests that ended in the last five "
            "minutes. This is what one client sees, not the sum over clients.",
            speed(RECENT),
        ).decimals(1),
        times(
            "Decode speed-up over off (estimate)",
            "The time that decoding would have taken with speculation off, by the speeds the "
            "gateway has learned, over the time it took. Prefill and switching are left out.",
            ratio(total("baseline_decode_seconds", RANGE), total("compared_decode_seconds", RANGE)),
        ),
        figure(
            "Requests speculating",
            "percentunit",
            "The share of requests in the time range that ran on a drafting profile. "
            "One that moved midway counts once on each profile.",
            ratio(
                total("attempts", RANGE, where=f'{MODEL}, speculation="on"'),
                total("attempts", RANGE, where=MODEL),
            ),
        ).decimals(0),
        figure(
            "Health",
            "none",
            "Whether a backend of this model is down by a fault; the status page has its error. "
            "One that was unloaded to make room is healthy.",
            f"sum(draftgate_backend_failed{{{MODEL}}})",
        )
        .mappings([healthy, failed])
        .thresholds(colours("red"))
        .no_value("Gateway down"),
    ]


def speculation_row() -> list[Any]:
    return [
        bars(
            "Speed by context",
            SPEED,
            "Decode speed over the time range, by the upper edge of the context band in tokens. "
            "A drafter with a cliff stands above off up to one band and below it from the next.",
            speed(RANGE, "profile, context"),
            across="context",
        ),
        bars(
            "Acceptance by context",
            "percentunit",
            "The share of drafted tokens that were kept, by the upper edge of the context band. "
            "A fall often explains a cliff, but high acceptance does not prove a gain.",
            acceptance(RANGE, "profile, context"),
            across="context",
        ).max(1),
        bars(
            "Speed: first turn against follow-up",
            SPEED,
            "Decode speed over the time range. A follow-up has a finished answer in its history.",
            speed(RANGE, "profile, turn"),
            across="turn",
        ),
        bars(
            "Acceptance: first turn against follow-up",
            "percentunit",
            "The share of drafted tokens that were kept. Some drafters fade on follow-ups.",
            acceptance(RANGE, "profile, turn"),
            across="turn",
        ).max(1),
        lines(
            "Speed over time",
            SPEED,
            "Decode speed of each profile, over five minutes.",
            {"{{profile}}": speed(RECENT, "profile")},
        ),
        events(
            "Decisions by reason",
            "Where requests started, and why: best (expected to finish soonest), explore (a "
            "trial), pinned, rule, required (as by logprobs) or failover.",
            {
                "{{profile}}: {{reason}}": total(
                    "requests", STEP, "profile, reason", f'{PROFILE}, reason!="none"'
                )
                + " > 0"
            },
        ),
    ]


def cost_row() -> list[Any]:
    cached = total("prompt_tokens", RECENT, "profile", f'{PROFILE}, source="cached"')
    return [
        lines(
            "Time to first token",
            "s",
            "From arrival to the first token, over five minutes: queue, load and prefill.",
            {
                "{{profile}} median": quantile(0.5, "time_to_first_token_seconds"),
                "{{profile}} 95%": quantile(0.95, "time_to_first_token_seconds"),
            },
        ),
        lines(
            "Cache reuse",
            "percentunit",
            "The share of prompt tokens that came from a cache, over five minutes.",
            {"{{profile}}": ratio(cached, total("prompt_tokens", RECENT, "profile"))},
        ).max(1),
        lines(
            "Large prompt reads by cause",
            "s",
            "Time spent on reads of 1,024 tokens or more that no cache held, over five minutes.",
            {"{{cause}}": total("reread_seconds", RECENT, "cause", MODEL)},
        ),
        events(
            "Switches",
            "Changes of profile. A toggle is free, a handoff moves the cache, a reread computes "
            "the prompt again, and a swap stops one process to load another.",
            {"{{kind}}: {{cause}}": total("switches", STEP, "kind, cause", MODEL) + " > 0"},
        ).no_value("No switches"),
    ]


def machine_row() -> list[Any]:
    return [
        lines(
            "Memory against budget",
            "bytes",
            "What the backends of all models use on each device, and what they may use. "
            "On host, mapped weights that processes share count once for each.",
            {
                "{{device}} used": "sum by (device) (draftgate_backend_memory_bytes)",
                "{{device}} budget": "max by (device) (draftgate_memory_budget_bytes)",
            },
        ).span(8),
        lines(
            "Queue",
            "short",
            "Requests waiting for a slot or a load, and requests running.",
            {
                "waiting": f"sum(draftgate_requests_waiting{{{MODEL}}})",
                "running on {{profile}}": (
                    f"sum by (profile) (draftgate_requests_in_flight{{{PROFILE}}})"
                ),
            },
        ).span(8),
        events(
            "Outcomes and restarts",
            "How requests ended, and backends that were restarted after a fault.",
            {
                "{{outcome}}": total("requests", STEP, "outcome", MODEL) + " > 0",
                "restarts": total("backend_restarts", STEP, where=MODEL),
            },
        ).span(8),
    ]


def variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )


def build() -> str:
    board = (
        dashboard.Dashboard("draftgate")
        .uid("draftgate")
        .description("What the gateway gains over your own command, and why.")
        .time("now-3h", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
        .with_variable(variable("model", "draftgate_requests_waiting"))
        .with_variable(
            variable("profile", f"draftgate_requests_in_flight{{{MODEL}}}")
            .multi(True)
            .include_all(True)
            .all_value(".*")
            .current(model.VariableOption(True, "All", "$__all"))
        )
    )
    rows = {
        None: [*verdict_row(), *top_row()],
        "Where speculation pays": speculation_row(),
        "What switching costs": cost_row(),
        "The machine": machine_row(),
    }
    for title, panels in rows.items():
        if title:
            board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    document = json.loads(JSONEncoder().encode(board.build()))
    for number, panel in enumerate(document["panels"], start=1):
        panel["id"] = number
    return json.dumps(document, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    TARGET.write_text(build(), encoding="utf-8", newline="\n")
