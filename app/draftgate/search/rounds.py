"""A paired replay: the user's command (A) and a candidate (B) run as A B B A.

The search, the confirmation of a winner and the audit all measure this way. The order cancels a
steady drift of the machine, and each side's repeat shows a stall or a slow spell.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, Self

from draftgate.policy.types import Observation
from draftgate.search.candidates import Candidate
from draftgate.search.jobs import Pass, Replay
from draftgate.search.requests import Request, in_order
from draftgate.state.base import LARGEST
from draftgate.state.search import Comparison, Side

FEWEST_TOKENS = 4  # of a run that has a speed
AGREEMENT = 1.3  # times as long as its repeat, past which a run is thrown away
JITTER = 0.05  # seconds that any run may lose to the system's scheduler
LEAST_SECONDS = 1.0  # that count as the quickest, since any run may lose a moment


@dataclass(frozen=True, slots=True)
class Run:
    read: int  # prompt tokens
    read_seconds: float
    tokens: int = 0  # after the first; 0 where it ended before it had a speed
    seconds: float = 0.0
    drafted: int = 0
    accepted: int = 0
    is_cut: bool = False  # before its first token, so it reads at least this slowly

    @classmethod
    def of(cls, replay: Replay) -> Self | None:
        seen = replay.seen
        if not (seen and seen.teaches and _is_sound(seen)):
            return None
        if not (seen.generated or seen.finished):
            # A server that reports no progress had read at most the whole prompt.
            read = seen.prompt_tokens or replay.request.situation.context
            return cls(read, seen.prefill_seconds, is_cut=True)
        if not seen.decode_seconds or (seen.finished and seen.generated < FEWEST_TOKENS):
            return cls(seen.prompt_tokens, seen.prefill_seconds)
        decode = max(1, seen.generated - 1), seen.decode_seconds
        drafts = seen.drafted, min(seen.accepted, seen.drafted)
        return cls(seen.prompt_tokens, seen.prefill_seconds, *decode, *drafts)

    @property
    def steps(self) -> int:
        return max(1, self.tokens - self.accepted)


Runs = dict[int, Run]  # by the request's place in the round


class Limits(NamedTuple):
    """After which a replay is ended."""

    tokens: int | None  # of an answer, where `tune` states it
    # Times as long as the quickest known:
    decode: float
    prefill: float


class Round:
    """Comparisons on one set of requests. It lasts no longer than its idle spell."""

    def __init__(
        self,
        number: int,
        command: Candidate,
        has_ngrams: Callable[[Candidate], bool],
        limits: Limits,
        choosing: Sequence[Request],
        held_out: Sequence[Request],
    ) -> None:
        self.number, self.choosing, self.held_out = number, set(choosing), set(held_out)
        self.requests = requests = in_order([*choosing, *held_out])
        self.is_first_look = bool(choosing and held_out)
        self.compared: set[Candidate] = set()
        self.unseen: dict[Candidate, Comparison] = {}  # on the held-out half of a first look
        self.refused: list[Request] = []  # by the command, so they are of no use
        self._command, self._has_ngrams, self._limits = command, has_ngrams, limits
        self._before: Runs = {}  # the command's latest pass, which also opens the next comparison
        # The quickest known, for the time limits: seconds a token, and seconds a prompt token.
        self._paces = {place: r.pace or math.inf for place, r in enumerate(self.requests)}
        read = sum([request.read for request in requests if request.prefill_seconds])
        self._read_pace = sum([r.prefill_seconds for r in requests]) / max(1, read) or math.inf

    def compare(self, candidate: Candidate) -> Generator[Pass, None, Comparison | None]:
        """None where the passes do not bear each other out."""
        before = self._before or (yield from self._pass(self._command))
        if not before:
            return None
        self._before = before
        first = yield from self._pass(candidate)
        second = first and (yield from self._pass(candidate))
        if not second:
            return None
        after = self._before = yield from self._pass(self._command)
        own, command = _Repeated(first, second), _Repeated(before, after)
        if not (own.is_steady and command.is_steady):
            return None
        compared = partial(self._comparison, candidate, own, command)
        if self.is_first_look and (unseen := compared(held_out=True)):
            self.unseen[candidate] = unseen
        if found := compared(held_out=not self.choosing):
            self.compared.add(candidate)
        return found

    def _pass(self, candidate: Candidate) -> Generator[Pass, None, Runs]:
        begun, replays = set(), []
        for place, request in enumerate(self.requests):
            tokens = min(request.answer, self._limits.tokens or request.answer)
            # The whole prompt may have to be read, where the turn before left no usable cache.
            reading = _limit(self._limits.prefill, self._read_pace * request.situation.context)
            writing = _limit(self._limits.decode, self._paces[place] * tokens)
            cold = request.conversation not in begun
            replays.append(Replay(request, tokens, cold, reading, writing))
            begun.add(request.conversation)
        yield Pass(candidate, _grouped(replays), self._has_ngrams(candidate))
        runs = {place: run for place, replay in enumerate(replays) if (run := Run.of(replay))}
        for place, run in runs.items():
            if run.tokens:
                self._paces[place] = min(self._paces[place], run.seconds / run.tokens)
        self._read_pace = min(self._read_pace, _read_pace(list(runs.values())) or math.inf)
        if candidate == self._command and not any(run.tokens for run in runs.values()):
            is_too_slow = any(r.seen and not r.seen.finished for r in replays)
            self.refused = [] if is_too_slow else self.requests
        return runs

    def _comparison(
        self, candidate: Candidate, own: "_Repeated", command: "_Repeated", *, held_out: bool
    ) -> Comparison | None:
        # A side that read too slowly to answer is judged on its reading alone.
        own_paces = command.paces | own.paces if own.never_answered else own.paces
        their_paces = own.paces | command.paces if command.never_answered else command.paces
        half = self.held_out if held_out else self.choosing
        places = [n for n in sorted(own_paces.keys() & their_paces) if self.requests[n] in half]
        # Where the long answers were thrown away, the short ones cannot stand for them.
        answered = [self.requests[n] for n in own.answered & command.answered]
        tokens = sum([request.answer for request in answered if request in half])
        if not places or 2 * sum([self.requests[n].answer for n in places]) < tokens:
            return None
        return Comparison(
            candidate=candidate.key,
            round=self.number,
            held_out=held_out,
            places=places,
            conversations=[self.requests[place].conversation for place in places],
            tokens=[self.requests[place].answer for place in places],
            own=own.side([own_paces[place] for place in places]),
            command=command.side([their_paces[place] for place in places]),
            drift=math.hypot(own.drift, command.drift),
        )


class _Repeated:
    """One side's two passes, less the runs that disagree with their repeat."""

    def __init__(self, first: Runs, second: Runs) -> None:
        pairs = {place: (run, second[place]) for place, run in first.items() if place in second}
        answered = {place: (a, b) for place, (a, b) in pairs.items() if a.tokens and b.tokens}
        self.answered = set(answered)
        self._decodes = {place: pair for place, pair in answered.items() if _decodes_agree(*pair)}
        self._reads = [run for pair in pairs.values() for run in _agreeing_reads(*pair)]
        self.paces = {
            place: (a.seconds + b.seconds) / (a.tokens + b.tokens)
            for place, (a, b) in self._decodes.items()
        }
        self.never_answered = any(
            (a.is_cut or b.is_cut) and _agreeing_reads(a, b) for a, b in pairs.values()
        )
        # What is left must be most of it, or the few runs that agree may do so by chance.
        read = sum([run.read for pair in pairs.values() for run in pair])
        reads_hold = 2 * sum([run.read for run in self._reads]) >= read
        self.is_steady = bool(pairs) and reads_hold and 2 * len(self._decodes) >= len(answered)

    @property
    def drift(self) -> float:
        """Time a step hardly depends on the text, so a change in it is the machine's."""
        if not self._decodes:
            return 0.0
        before, after = (
            sum([run.seconds for run in runs]) / sum([run.steps for run in runs])
            for runs in zip(*self._decodes.values(), strict=True)
        )
        return abs(math.log(after / before))

    def side(self, paces: list[float]) -> Side:
        runs = [run for pair in self._decodes.values() for run in pair]
        return Side(
            paces=paces,
            read_pace=_read_pace(self._reads),
            seconds=sum([run.seconds for run in runs]),
            steps=sum([run.steps for run in runs]),
            drafted=sum([run.drafted for run in runs]),
            accepted=sum([run.accepted for run in runs]),
        )


def _limit(patience: float, seconds: float) -> float | None:
    return patience * max(LEAST_SECONDS, seconds) if seconds < math.inf else None


def _agreeing_reads(a: Run, b: Run) -> list[Run]:
    """A run that was cut agrees with any that is slower still."""
    quicker, slower = sorted([a, b], key=lambda run: _read_pace([run]))
    if quicker.is_cut:
        return [slower, slower]
    return [a, b] if _agree(a.read_seconds, a.read, b.read_seconds, b.read) else []


def _decodes_agree(a: Run, b: Run) -> bool:
    """Sampled answers differ, so two sound runs may agree only in the time of a step."""
    by_token = _agree(a.seconds, a.tokens, b.seconds, b.tokens)
    return by_token or _agree(a.seconds, a.steps, b.seconds, b.steps)


def _agree(seconds: float, count: int, other_seconds: float, other_count: int) -> bool:
    less, more = sorted([seconds, other_seconds * max(1, count) / max(1, other_count)])
    return more <= AGREEMENT * less + JITTER


def _read_pace(runs: Sequence[Run]) -> float:
    return sum([run.read_seconds for run in runs]) / max(1, sum([run.read for run in runs]))


def _is_sound(seen: Observation) -> bool:
    decode_is_sound = not seen.decode_seconds or 1e-6 < seen.decode_seconds < LARGEST / 100
    return decode_is_sound and 0 <= seen.prefill_seconds < LARGEST / 100


def _grouped(replays: list[Replay]) -> list[list[Replay]]:
    """As many at a time as ran live. Each stream takes a stretch, so turns stay in order."""
    groups = []
    for streams, alike in groupby(replays, key=lambda replay: replay.request.streams):
        members = list(alike)
        if streams == 1:
            groups += [[replay] for replay in members]
            continue
        count = math.ceil(len(members) / streams)
        for start in range(count):
            group = members[start::count]
            # A short group is filled up with copies, whose results nobody reads.
            others = [replay for replay in members if replay not in group] + group * streams
            groups.append(group + [replace(other) for other in others[: streams - len(group)]])
    return groups
