"""A search's outcome as a model's part of the report."""

from collections.abc import Iterator
from typing import Any

from draftgate.bench.tune.cells import make_cells
from draftgate.bench.tune.grid import Step
from draftgate.bench.tune.report import ModelResult, ProfileResult
from draftgate.bench.tune.samples import Run, Sample
from draftgate.config.schema import OFF, ModelConfig
from draftgate.idle.on_demand import Outcome
from draftgate.policy.types import band_of


def search_result(outcome: Outcome, settings: ModelConfig | None) -> ModelResult:
    search = outcome.search
    runs: dict[str, list[Run]] = {}
    for number, (name, situation, seen) in enumerate(outcome.replays):
        step = Step(band_of(situation.context), situation.content, run=number)
        sample = Sample(situation.turn_kind, seen, None if seen.finished else "cut")
        runs.setdefault(name, []).append(Run("", step, [sample], 0.0, 0.0))
    profiles = [
        ProfileResult(each["profile"], each["args"], None, each.get("reason"))
        for each in (*search["measured"], *search["dropped"])
    ]
    listed = {profile.name for profile in profiles}
    profiles += [ProfileResult(name, "", None, None) for name in runs if name not in listed]
    return ModelResult(
        outcome.model,
        OFF if OFF in runs else search["command"],
        profiles,
        [cell for name, own in runs.items() for cell in make_cells(name, own)],
        [*_advice(search, settings), *outcome.advice],
        [f"{each['profile']} was dropped, as {each['reason']}." for each in search["dropped"]],
        search["winner"],
        outcome.command,
        search,
    )


def _advice(search: dict[str, Any], settings: ModelConfig | None) -> Iterator[str]:
    winner, command = search["winner"], search["command"]
    found = next((each for each in search["measured"] if each["profile"] == winner), None)
    if found is None:
        yield f"Nothing has been compared with {command}."
        return
    if settings and not settings.search and winner not in settings.profiles:
        yield f"To serve {winner}, set search: true on the model, or add a profile: {found['args']}"
    if winner == command:
        yield f"Your command ({command}) stays, at 1.00×: nothing is faster by more than the noise."
    elif found["ratio"]:
        yield (
            f"{winner} is {found['ratio']:.2f}× as fast as your command ({command}), within "
            f"{found['low']:.2f} to {found['high']:.2f} on {found['requests']} requests."
        )
    else:
        yield f"{winner} won an earlier search, and has yet to be measured again."
