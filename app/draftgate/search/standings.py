"""The comparisons so far: who leads, who is confirmed, and whether the winner still holds."""

import math
from collections.abc import Hashable, Iterable
from itertools import product

from draftgate.search.candidates import OFF, Candidate
from draftgate.search.lengths import Curve
from draftgate.search.statistics import Gap, Sample, gap
from draftgate.state.search import Comparison, Side

KEPT = 8  # comparisons of each candidate
MOST_ROUNDS = 4  # of one candidate, on each half of the requests
MOST_CONTENDERS = 3  # close candidates that are tried again
LEAST_GAIN = 0.01  # of total time, for the winner to change
LARGE_LEAD = 0.1  # of total time; such a leader is confirmed before the rest are tried
# In standard errors:
SURE = 1.5  # the lead over the user's command that confirms a candidate
LIKELY = 0.75  # the lead over an earlier winner that does
BEATEN = 2.0  # behind the winner, past which a candidate is not tried again
CHANGED = 3.0  # between a comparison and those before it, to show that the traffic has changed
# By how much one conversation may favour a config, in the log of decode time.
TEXT_NOISE = 0.15  # over one with another drafter
LENGTH_NOISE = 0.2  # over the same drafter, for each factor of e between their draft lengths


class Standings:
    def __init__(self, command: Candidate) -> None:
        self.command = self.winner = command
        self.comparisons: dict[Candidate, list[Comparison]] = {}  # oldest first
        self.reading = 0.0  # prompt tokens that the traffic reads for each token generated
        self._gaps: dict[Hashable, Gap | None] = {}  # planning asks for the same ones many times

    def add(self, candidate: Candidate, comparison: Comparison) -> None:
        self.comparisons[candidate] = [*self.comparisons.get(candidate, ()), comparison][-KEPT:]
        self._gaps.clear()

    def forget_the_losers(self) -> None:
        self.comparisons = {c: own for c, own in self.comparisons.items() if c == self.winner}

    def gap(self, one: Candidate, other: Candidate, *, held_out: bool = False) -> Gap | None:
        """From the rounds in which both ran; with `held_out`, only those that chose neither."""
        counts = len(self.comparisons.get(one, ())), len(self.comparisons.get(other, ()))
        if (key := (one, other, held_out, counts, self.reading)) not in self._gaps:
            self._gaps[key] = self._gap(one, other, held_out)
        return self._gaps[key]

    def _gap(self, one: Candidate, other: Candidate, held_out: bool) -> Gap | None:
        if one == self.command:
            found = None if other == one else self.gap(other, one, held_out=held_out)
            return found and found.reversed()
        own = [c for c in self.comparisons.get(one, ()) if c.held_out or not held_out]
        if other == self.command:
            return self._against_the_command(one, own)
        pairs = product(own, self.comparisons.get(other, ()))
        alike = [(a, b) for a, b in pairs if (a.round, a.held_out) == (b.round, b.held_out)]
        samples = [Sample.between(*pair) for pair in alike]
        return gap(samples, self.reading, _text_noise(one, other))

    def rivals(self) -> dict[Candidate, Gap]:
        """How each measured candidate compares with the winner, fastest first.

        One that never ran beside it is placed by way of the command. That only chooses what to
        measure next, and is never shown.
        """
        own, found = self.gap(self.winner, self.command), {}
        for candidate in self.comparisons.keys() - {self.winner}:
            direct, theirs = self.gap(candidate, self.winner), self.gap(candidate, self.command)
            if not direct and own and theirs:
                direct = Gap(theirs.size - own.size, math.hypot(own.error, theirs.error), 0)
            if direct and self._drafts(candidate):
                found[candidate] = direct
        return dict(sorted(found.items(), key=lambda item: (item[1].size, item[0].key)))

    def leaders(self) -> list[Candidate]:
        """Those that are likely to beat the winner, and worth another round to confirm."""
        return [
            candidate
            for candidate, found in self._ahead().items()
            if len(self.done(candidate, True)) < MOST_ROUNDS or found.leads(LARGE_LEAD, SURE)
        ]

    def contenders(self) -> list[Candidate]:
        """Those that more conversations may yet show to be better than the winner."""
        rivals = self.rivals().items()
        close = [c for c, found in rivals if found.size + LEAST_GAIN < BEATEN * found.error]
        open_ = [c for c in close[:MOST_CONTENDERS] if len(self.done(c, False)) < MOST_ROUNDS]
        return sorted(open_, key=lambda candidate: len(self.done(candidate, False)))

    def confirmed(self) -> list[Candidate]:
        return list(filter(self._is_confirmed, self._ahead()))

    def done(self, candidate: Candidate, held_out: bool) -> list[Comparison]:
        """Its comparisons on one half of the requests."""
        return [c for c in self.comparisons.get(candidate, ()) if c.held_out == held_out]

    def _ahead(self) -> dict[Candidate, Gap]:
        return {c: found for c, found in self.rivals().items() if found.leads(LEAST_GAIN, LIKELY)}

    def _is_confirmed(self, candidate: Candidate) -> bool:
        """Whether it beats the command and the winner, on requests that did not choose it."""
        bars = {self.winner: LIKELY, self.command: SURE}
        gaps = ((self.gap(candidate, other, held_out=True), bar) for other, bar in bars.items())
        return all(found and found.leads(LEAST_GAIN, errors) for found, errors in gaps)

    def forget_what_is_contradicted(self, candidate: Candidate, new: int) -> bool:
        """Its earlier comparisons, if the `new` latest contradict them. Returns whether it did."""
        earlier, latest = self.comparisons[candidate][:-new], self.comparisons[candidate][-new:]
        before = self._against_the_command(candidate, earlier)
        now = self._against_the_command(candidate, latest)
        if not (before and now):
            return False
        differs = abs(now.size - before.size) > CHANGED * math.hypot(now.error, before.error)
        has_turned = (now.reversed() if before.size < 0 else now).leads(LEAST_GAIN, SURE)
        if differs or has_turned:
            self.comparisons[candidate] = latest
        return differs or has_turned

    def shown(self, one: Candidate, other: Candidate) -> Gap | None:
        """A leader is partly chosen by luck, so its figure comes from held-out requests."""
        return self.gap(one, other, held_out=True) or self.gap(one, other)

    def winners_reading_time(self) -> float:
        """Times as long as the command takes to read a prompt, and at least 1."""
        known = [c for c in self.comparisons.get(self.winner, ()) if c.command.read_pace]
        return max([1.0, *(c.own.read_pace / c.command.read_pace for c in known[-1:])])

    def curve(self, candidate: Candidate) -> Curve | None:
        """Its drafter's speed at every length, from this one. None if it has drafted nothing."""
        sides, length = self._sides(candidate), candidate.length
        if not length or not (drafted := sum([side.drafted for side in sides.values()])):
            return None
        step_over_off = None
        for number, off in self._sides(OFF).items():
            if (own := sides.get(number)) and own.drafted and off.seconds:
                step_over_off = own.seconds * length / own.drafted / (off.seconds / off.steps)
        acceptance = sum([side.accepted for side in sides.values()]) / drafted
        return Curve.through(length, acceptance, step_over_off)

    def _sides(self, candidate: Candidate) -> dict[int, Side]:
        """By round."""
        if candidate == self.command:
            return {c.round: c.command for own in self.comparisons.values() for c in own}
        return {c.round: c.own for c in self.comparisons.get(candidate, ())}

    def _drafts(self, candidate: Candidate) -> bool:
        """A drafter that drafted nothing did the work of `off`, and cannot be better than that."""
        return candidate == OFF or any(side.drafted for side in self._sides(candidate).values())

    def _against_the_command(self, candidate: Candidate, own: Iterable[Comparison]) -> Gap | None:
        return gap(list(map(Sample.of, own)), self.reading, _text_noise(candidate, self.command))


def _text_noise(one: Candidate, other: Candidate) -> float:
    """Easy text favours a long draft, as it may favour another drafter.

    On hard text a much longer draft loses heavily, while a shorter one never loses much.
    """
    if one.source != other.source:
        return TEXT_NOISE
    longer = LENGTH_NOISE * math.log((one.length or 1) / (other.length or 1))
    return longer if longer > 0 else min(TEXT_NOISE, -longer)
