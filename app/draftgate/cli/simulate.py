"""`draftgate simulate`: the policy on a table of speeds, beside fixed profiles and the ideal."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from draftgate.bench.simulator.compare import LONG_WAIT, compare
from draftgate.bench.simulator.load import load_scenario, shipped_names
from draftgate.bench.simulator.scenario import OFF
from draftgate.config.text import printable
from draftgate.errors import ConfigError


def command(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help=f"A scenario file, or one of: {', '.join(shipped_names())}."
        ),
    ],
    seeds: Annotated[
        int | None,
        typer.Option(min=1, max=1000, metavar="N", help="Runs of each workload. Default: 5."),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many fit in memory at once. Default: all."),
    ] = None,
    handoff: Annotated[
        bool | None, typer.Option(help="Whether caches can move between processes.")
    ] = None,
    tuned: Annotated[
        bool | None, typer.Option(help="Start with speeds known, as after `draftgate tune`.")
    ] = None,
    typed: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The user's command: a profile, or a head's config such as n4-p0.85.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run the policy on a table of speeds, beside fixed profiles and the ideal."""
    asked = {"seeds": seeds, "processes": processes, "handoff": handoff, "tuned": tuned}
    scenario = load_scenario(file).varied(**{k: v for k, v in asked.items() if v is not None})
    if typed is not None:
        try:
            scenario.check_name(typed)
        except ValueError as error:
            raise ConfigError(f"--typed: {error}.") from None
        scenario = scenario.varied(typed=typed)
    resident = min(scenario.processes or len(scenario.listed), len(scenario.listed))
    console = Console(highlight=False)
    if not as_json:
        switching = f"{resident} resident, hand-off {'works' if scenario.handoff else 'fails'}"
        console.print(Text(printable(scenario.about or file).strip()), soft_wrap=True)
        sizes = dict.fromkeys(
            f"{workload.days} days" if workload.days else f"{scenario.requests} requests"
            for workload in scenario.workloads.values()
        )
        console.print(
            f"Simulated: {' or '.join(sizes)}, mean of {scenario.seeds} seeds, "
            f"{'one process with the toggle' if scenario.toggle else switching}.",
            soft_wrap=True,
        )
    results = {}
    for name, workload in scenario.workloads.items():
        results[name] = compare(scenario, workload).summary()
        if not as_json:
            _show(console, name, results[name])
    if as_json:
        settings = scenario.model_dump(include={"requests", "seeds", "handoff", "toggle", "tuned"})
        settings |= {"typed": scenario.listed[0], "processes": resident}
        report = {"simulated": True, **settings, "workloads": results}
        typer.echo(json.dumps(report, indent=2))


def _show(console: Console, workload: str, result: dict[str, Any]) -> None:
    seconds = result["seconds"]
    table = Table(Text(printable(workload)).markup, box=box.SIMPLE_HEAD)
    for heading in ("total seconds", "over ideal", "speed-up over off"):
        table.add_column(heading, justify="right")
    rows = {"ideal": seconds["ideal"], "draftgate": seconds["policy"]}
    rows |= {f"always {name}": total for name, total in seconds["fixed"].items()}
    if seconds["hand_rule"] is not None:
        rows["hand rule"] = seconds["hand_rule"]
    for name, total in rows.items():
        table.add_row(
            Text(printable(name)),
            f"{total:,.0f}",
            f"{total / seconds['ideal'] - 1:+.1%}",
            f"{seconds['fixed'][OFF] / total:.2f}x",
            style="bold" if name == "draftgate" else None,
        )
    console.print(table)
    console.print(
        f"  A run has {result['trials']:.0f} trials, {result['rescues']:.0f} rescues and at most "
        f"{result['most_swaps']} swaps. Worst seed against off: "
        f"{result['worst_seed_over_off'] - 1:+.1%} time.",
        soft_wrap=True,
    )
    against = f"  Against the typed command: {result['over_typed'] - 1:+.1%} time."
    if result["second_day_decode"] is not None:
        against += (
            f" The second day's decode takes {result['second_day_decode'] - 1:+.1%} over the best "
            f"fixed config's. Idle work makes {result['visits']:.0f} passes, and holds up "
            f"{result['long_waits']:.2%} of requests for over {LONG_WAIT:.0f} s."
        )
    console.print(against, soft_wrap=True)
    for line in result["advice"]:
        console.print(Text(f"  {printable(line)}"), soft_wrap=True)
