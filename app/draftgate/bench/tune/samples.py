"""Single measurements, and the journal that lets an interrupted tune resume."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from draftgate.bench.tune.grid import Step
from draftgate.errors import DraftgateError
from draftgate.policy.types import Observation, Turn
from draftgate.state.tune import Flaw, RunState

MAX_AGE = 7 * 86400  # seconds; an older run says little of the machine as it is now


@dataclass(frozen=True, slots=True)
class Sample:
    turn: Turn
    observation: Observation
    flaw: Flaw | None = None
    answered: bool = True  # False: all of it was reasoning

    @property
    def prefill_speed(self) -> float | None:
        seen = self.observation
        return seen.prompt_tokens / seen.prefill_seconds if seen.prefill_seconds > 0 else None


@dataclass(slots=True)
class Run:
    """A finished step."""

    key: str  # of the profile, its files, its hardware and the prompts
    step: Step
    samples: list[Sample]
    seconds: float
    time: float  # Unix
    seeded: bool = False


def runs_of_cell(runs: Iterable[Run], step: Step) -> list[Run]:
    return [run for run in runs if run.step.cell == step.cell]


def samples_of(runs: Iterable[Run]) -> list[Sample]:
    return [sample for run in runs for sample in run.samples]


def decode_speeds(samples: Iterable[Sample]) -> list[float]:
    return [speed for sample in samples if (speed := sample.observation.tokens_per_second)]


_RUN = TypeAdapter(Run)


class Journal:
    """One line a run, so that being killed loses only the run in progress. Blocks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs: list[Run] = []

    def load(self, now: float) -> None:
        with self._reporting(), suppress(FileNotFoundError), self.path.open("rb") as lines:
            for line in lines:
                with suppress(ValidationError):
                    stored = RunState.model_validate_json(line)
                    self.runs.append(_RUN.validate_python(stored.model_dump()))
        self.runs = [run for run in self.runs if now - run.time < MAX_AGE]

    def add(self, run: Run) -> None:
        self.runs.append(run)
        with self._reporting(), self.path.open("ab") as file:
            file.write(_RUN.dump_json(run) + b"\n")

    def forget(self, keys: Container[str]) -> None:
        """Writes the file anew, without the runs that have these keys."""
        self.runs = [run for run in self.runs if run.key not in keys]
        partial = self.path.with_suffix(".partial")
        with self._reporting():
            self.path.parent.mkdir(exist_ok=True)
            partial.write_bytes(b"".join(_RUN.dump_json(run) + b"\n" for run in self.runs))
            partial.replace(self.path)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DraftgateError(
                f"cannot use {self.path}: {error.strerror}. Free some space, or set state_dir."
            ) from None
