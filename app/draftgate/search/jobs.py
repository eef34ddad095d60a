"""What the search asks of its driver, which is the idle worker or the simulator."""

from dataclasses import dataclass
from enum import StrEnum

from draftgate.policy.types import Observation
from draftgate.search.audit import Key
from draftgate.search.candidates import Candidate
from draftgate.search.requests import Request


class Step(StrEnum):
    TRY = "measuring"
    CONFIRM = "confirming"
    CHECK = "checking the answers of"
    AUDIT = "auditing"
    RETURN = "loading"  # the winner, which live requests have pushed out; it has no jobs


@dataclass(frozen=True, slots=True)
class Task:
    step: Step
    candidate: Candidate
    urgent: bool  # it is likely to change the winner, or gives the first verdict
    batch: Key | None = None  # of an audit
    may_gain_much: bool = False  # a step towards a far faster winner, which may overdraw the budget


@dataclass(slots=True)
class Replay:
    request: Request
    max_tokens: int
    cold: bool  # read the whole prompt, whatever is cached, so that prefill is timed
    prefill_limit: float | None  # seconds after which it is ended, unfinished
    decode_limit: float | None
    seen: Observation | None = None  # set by the driver, unless the request was refused


@dataclass(slots=True)
class Pass:
    """Load a candidate, and replay these groups in turn, until one gives no token in time.

    The replays of a group run side by side. Each starts again until the last has ended, so that
    all meet the same load.
    """

    candidate: Candidate
    groups: list[list[Replay]]
    new_process: bool  # one that is running may have seen these requests, which flatters n-grams

    @property
    def replays(self) -> list[Replay]:
        return [replay for group in self.groups for replay in group]


@dataclass(slots=True)
class AnswerCheck:
    """Have a candidate answer these requests, and see whether `off` would have said the same."""

    candidate: Candidate
    requests: list[Request]
    faults: list[str] | None = None  # set by the driver, once it has found out


Job = Pass | AnswerCheck
