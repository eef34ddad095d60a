"""The results of a tune, ready to be shown in any format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from draftgate.bench.tune.advice import TIE, Choice, advise, best_single
from draftgate.bench.tune.cells import Cell, make_cells
from draftgate.bench.tune.cliffs import find_cliff
from draftgate.bench.tune.grid import Settings
from draftgate.bench.tune.samples import samples_of
from draftgate.bench.tune.sweep import Subject
from draftgate.engine.args.plain_command import plain_command
from draftgate.memory import Devices


@dataclass(frozen=True, slots=True)
class ProfileResult:
    name: str
    args: str  # what it adds to the model's
    load_seconds: float | None
    error: str | None


@dataclass(frozen=True, slots=True)
class ModelResult:
    name: str
    baseline: str
    profiles: list[ProfileResult]
    cells: list[Cell]
    advice: list[str]
    notes: list[str]
    best_profile: str | None
    command: str | None
    search: dict[str, Any] | None = None  # as in a gateway's status; None for a sweep


@dataclass(frozen=True, slots=True)
class Report:
    hardware: str
    settings: Settings
    models: list[ModelResult]
    complete: bool
    interrupted: bool
    seeded: bool

    @property
    def method(self) -> str:
        if any(model.search for model in self.models):
            return (
                "Each config answered the same requests twice, between two runs of your command. "
                "Speeds are of whole requests, prefill included."
            )
        return (
            f"Tokens a second for each stream: the median of {self.settings.runs} runs of "
            f"{self.settings.tokens} tokens (n= where fewer), each with its own prompt. "
            "Acceptance is in brackets. Prefill is of a cold prompt."
        )


def describe_hardware(devices: Devices) -> str:
    gpus = [f"{g.model} ({g.total / 2**30:.0f} GiB)" if g.total else g.model for g in devices.gpus]
    return ", ".join([*gpus, devices.processor, f"{devices.host_total / 2**30:.0f} GiB of memory"])


def model_result(subjects: Sequence[Subject]) -> ModelResult:
    """`subjects` are one model's, the baseline first."""
    by_name = {subject.plan.name: subject for subject in subjects}
    cells = [cell for name, s in by_name.items() for cell in make_cells(name, s.runs)]
    baseline = cells[0].profile if cells else subjects[0].plan.name
    # One that fails somewhere, or never got through a prompt, cannot be the only profile.
    broken = {cell.profile for cell in cells if cell.flaw == "cut" and not cell.decode}
    broken |= {name for name, subject in by_name.items() if subject.error or subject.failed}
    choice = best_single(cells, [n for n in by_name if n not in broken] or list(by_name))
    advice = advise(cells, baseline)
    for name, subject in by_name.items():
        if cliff := find_cliff(subject.runs, by_name[baseline].runs):
            advice.append(f"{name} {cliff}.")
    launch = None
    if choice:
        best = by_name[choice.profile]
        launch = best.plan.launch
        advice += _on_choice(choice, best, len({cell.profile for cell in cells}) > 1)
    profiles = [
        ProfileResult(name, str(s.plan.config.args), s.load_seconds, s.error)
        for name, s in by_name.items()
    ]
    return ModelResult(
        subjects[0].plan.model,
        baseline,
        profiles,
        cells,
        advice,
        _notes(subjects, cells),
        choice.profile if choice else None,
        plain_command(launch) if launch else None,
    )


def _on_choice(choice: Choice, best: Subject, has_rivals: bool) -> list[str]:
    if not has_rivals:
        return [f"Only {choice.profile} was measured, so there is nothing to compare."]
    lines = [f"The best single profile is {choice.profile}."]
    if choice.loss < TIE:
        lines[0] += " Choosing for each request would gain little on these prompts."
    else:
        lines[0] += (
            f" It takes {choice.loss:.0%} longer, on average, than the best for each request."
        )
    if best.trial:
        lines.append(f"It is not in your config. Its arguments are: {best.plan.config.args}")
    return lines


def _notes(subjects: Sequence[Subject], cells: Sequence[Cell]) -> list[str]:
    owners: dict[str, list[str]] = {}
    notes = []
    for subject in subjects:
        name, seen = subject.plan.name, samples_of(subject.runs)
        found = list(subject.notes)
        if subject.error:
            notes.append(f"{name} {subject.error.rstrip('.')}.")
        elif not seen and not subject.failed:
            found.append("there was no time left to measure it.")
        should_draft = subject.plan.launch and not subject.plan.baseline
        generated = any(sample.observation.generated for sample in seen)
        if generated and should_draft and not any(s.observation.drafted for s in seen):
            found.append("it never drafted. `draftgate doctor --start` may say why.")
        if generated and not any(sample.answered for sample in seen):
            found.append("its answers were all reasoning, whatever was asked. Raise --tokens.")
        for note in found:
            owners.setdefault(note, []).append(name)
    notes += [f"{', '.join(names)}: {note}" for note, names in owners.items()]
    meanings = {
        "cut": "cut: stopped early, at under a third of the speed without speculation.",
        "short": "short: the model ended its answers early. Advice and routing leave these out.",
        "looping": "looping: the answers repeated themselves. Advice and routing leave these out.",
    }
    return notes + [text for flaw, text in meanings.items() if any(c.flaw == flaw for c in cells)]
