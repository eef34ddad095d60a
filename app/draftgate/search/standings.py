"""How the candidates rank by the rounds so far, and who has beaten whom beyond the noise."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from draftgate.policy import stored
from draftgate.search import evidence
from draftgate.search.candidates import OFF, Candidate
from draftgate.search.evidence import PATIENCE, Gap, Round

MOST_CONTENDERS = 4  # in a round after the first
HOPELESS = math.log(1.3)  # slower than the round's first, which ends a visit early
EARLY_DOUBT = 1.5  # added to that after one request, half of it after two, and so on
SURE = 1.5  # standard errors, to leave one of the user's own configs
LIKELY = 1.0  # the same, to leave one that the search had found
BEATEN = 2.5  # the same, for a candidate to be dropped: another round costs only idle time
DISPROVED = 5.0  # the same, for the typed command: one conversation's text must not rule it out
LEAST_GAIN = 0.01  # of total time


@dataclass(slots=True)
class Standings:
    times: dict[Candidate, float] = field(default_factory=dict)  # total, in one arbitrary unit
    rejected: dict[Candidate, str] = field(default_factory=dict)  # with the reason
    rounds: list[Round] = field(default_factory=list)
    given_up: set[Candidate] = field(default_factory=set)  # a replay ran out of time
    reading: float = 0.0  # prompt tokens that the traffic has read for each token generated

    def start_again(self) -> None:
        """The times stay on show until a new round has replaced them."""
        self.rounds, self.given_up, self.reading = [], set(), 0.0

    def tried(self) -> set[Candidate]:
        return {c for round_ in self.rounds for c, runs in round_.runs.items() if runs}

    def may_win(self, candidate: Candidate) -> bool:
        if candidate in self.rejected or candidate in self.given_up:
            return False
        runs = evidence.runs_of(self.rounds, candidate)
        return candidate == OFF or any(run.drafted for run in runs)

    def is_hopeless(self, candidate: Candidate) -> bool:
        if candidate in self.given_up:
            return True
        found = self._gap(candidate, self.rounds[-1].reference)
        return found is not None and found.size > HOPELESS + EARLY_DOUBT / found.requests

    def contenders(self, winner: Candidate, typed: Candidate) -> list[Candidate]:
        """Those that more requests may yet show to be better."""
        close = [
            candidate
            for candidate, found in self._gaps_to(winner).items()
            if found.size + LEAST_GAIN < (DISPROVED if candidate == typed else BEATEN) * found.noise
        ]
        return close[:MOST_CONTENDERS]

    def rank(self) -> None:
        """Bring the times up to date with the latest round."""
        round_ = self.rounds[-1]
        unit = self.times.setdefault(round_.reference, 1.0)
        for candidate in round_.runs.keys() - self.rejected.keys() - {round_.reference}:
            if candidate in self.given_up:
                self.times[candidate] = unit * PATIENCE
            elif found := self._gap(candidate, round_.reference):
                self.times[candidate] = unit * math.exp(found.size)

    def leader(self, reference_is_given: bool, per_visit: int) -> Candidate:
        """The fastest of those that have beaten the latest round's first, or else that one."""
        reference = self.rounds[-1].reference
        for candidate, found in self._gaps_to(reference).items():
            errors = SURE if reference_is_given else LIKELY
            if len(self.rounds) > 1 and found.requests <= per_visit:
                errors = BEATEN  # one round must not undo several
            if -found.size > max(LEAST_GAIN, errors * found.noise):
                return candidate
        return reference

    def _gap(self, one: Candidate, other: Candidate) -> Gap | None:
        return evidence.gap(self.rounds, one, other, self.reading)

    def _gaps_to(self, winner: Candidate) -> dict[Candidate, Gap]:
        """Of those that may take its place, fastest first."""
        rivals = sorted(self.times.keys() - {winner}, key=lambda c: (self.times[c], c.key))
        return {c: found for c in rivals if self.may_win(c) and (found := self._gap(c, winner))}

    def export(self, rounds: int) -> dict[str, Any]:
        """With so many of its first rounds."""
        return {
            "times": {candidate.key: [[time]] for candidate, time in self.times.items()},
            "given_up": {candidate.key: [] for candidate in self.given_up},
            "rounds": {str(n): round_.export() for n, round_ in enumerate(self.rounds[:rounds])},
            "reading": [[self.reading]],
        }

    @classmethod
    def restore(cls, data: Any) -> Self:
        found = cls()
        for key in stored.mapping(data, "times"):
            for (time,) in stored.rows(data["times"], key, 1, limit=1):
                stored.require(time > 1 / stored.LARGEST, "times")
                found.times[Candidate.from_key(key)] = time
        found.given_up = {Candidate.from_key(key) for key in stored.mapping(data, "given_up")}
        # A writer may have sorted the keys as text.
        rounds = sorted(stored.mapping(data, "rounds").items(), key=lambda item: int(item[0]))
        found.rounds = [Round.restore(item) for _, item in rounds]
        for (reading,) in stored.rows(data, "reading", 1, limit=1):
            stored.require(reading >= 0, "reading")
            found.reading = reading
        return found
