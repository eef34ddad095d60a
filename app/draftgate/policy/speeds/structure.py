"""Explain what a smooth model cannot: a cliff, a drift, a strong effect, or just an odd run.

Each explanation is one more feature. The one with the best posterior odds is taken, until none
is likely enough.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import NamedTuple

from draftgate.policy.speeds import features as f
from draftgate.policy.speeds.regression import Features, Fit, Row, evidence

JUMP = 1.2**2  # prior variance of each effect, in log speed: users report collapses of about 3x
MOST_ROUNDS = 6  # each is a whole fit, so this bounds the time of a refit
MOST_CLIFFS = 2  # the few dozen samples that are kept cannot bear out more
SHALLOWEST_CLIFF = 256  # tokens; under it, runs differ more by their text than by their depth
# In log speed. A smaller step is left to the smooth model.
LEAST_CLIFF, LEAST_DRIFT = 0.3, 0.2
STALE = 20  # requests since a profile last ran, after which one run may show a drift
# Log prior odds: the rarer an explanation is, the more evidence it needs.
CLIFF_ODDS = -2.3  # one in ten, in each doubling of depth
RISE_ODDS = -1.5  # more, for a cliff past which it is faster
DRIFT_ODDS = -7.0  # one in a thousand, at each request
ODD_RUN_ODDS = -4.0  # one run in fifty
STRONG_ODDS = {
    **dict.fromkeys(range(f.CONTENT, f.DEPTH), -3.0),
    **dict.fromkeys(range(f.DEPTH, f.COUNT), -4.5),  # a cliff is the likelier cause
    f.FOLLOW_UP: -1.8,  # some drafters are known to lose on every follow-up
}
# A cliff or strong effect is taken at worse than even odds. A false one is soon refuted by a
# trial, while a missed one can hide a winner for good.
BENEFIT_OF_DOUBT = 1.0  # log odds


@dataclass(slots=True)
class Sample:
    point: f.Point
    value: float  # log seconds per token
    tokens: float
    tick: int  # requests that the model had served
    repeats: float = 0.0  # earlier samples from the same conversation, which share its text
    extra_variance: float = 0.0  # it was a probe, or things have changed since


class Cliff(NamedTuple):
    """Speed jumps somewhere between two depths, the nearest measured on either side."""

    low: float
    high: float
    below: int  # samples on each side
    above: int

    def share(self, depth: float) -> float:
        """The chance that this depth is past the cliff."""
        if depth <= self.low:
            return 0.0
        if depth >= self.high:
            return 1.0
        return math.log(depth / self.low) / math.log(self.high / self.low)


@dataclass(slots=True)
class Structure:
    fit: Fit
    cliffs: list[Cliff] = field(default_factory=list)
    strong: set[int] = field(default_factory=set)  # features far outside their prior
    odd: set[int] = field(default_factory=set)  # samples
    drift: int = 0  # so many of the oldest samples date from before a change

    @property
    def drift_size(self) -> float:
        """How much slower it has become."""
        return -self.fit.mean[-1] if self.drift else 0.0

    def value(self, point: f.Point, features: Features) -> float:
        """`features` are the point's own, without those of the cliffs."""
        value = self.fit.value(features)
        for index, cliff in enumerate(self.cliffs, f.COUNT):
            value += self.fit.mean[index] * cliff.share(point.depth)
        return value

    def encode(self, point: f.Point) -> list[tuple[int, float]]:
        features = f.encode(point)
        for index, cliff in enumerate(self.cliffs, f.COUNT):
            if share := cliff.share(point.depth):
                features.append((index, share))
        return features


def explain(
    samples: Sequence[Sample], noises: Sequence[float], baseline: bool, *, drift: bool = True
) -> Structure:
    """Samples come oldest first."""
    found = Structure(Fit(*f.priors(baseline)))
    for rounds_left in reversed(range(MOST_ROUNDS)):
        search = _Search(found, samples, noises, baseline)
        if not rounds_left or not search.improve(drift):
            break
    return found


class _Search:
    """One round: fit what has been found so far, then weigh every further explanation."""

    def __init__(
        self, found: Structure, samples: Sequence[Sample], noises: Sequence[float], baseline: bool
    ) -> None:
        self._found, self._samples = found, samples
        self._means, self._variances = f.priors(baseline)
        for feature in found.strong:
            self._variances[feature] += JUMP
        added = len(found.cliffs) + bool(found.drift)
        self._rows: list[Row] = []
        for index, (sample, noise) in enumerate(zip(samples, noises, strict=True)):
            features = found.encode(sample.point)
            if index < found.drift:
                features.append((f.COUNT + added - 1, 1.0))
            self._rows.append((features, sample.value, noise + JUMP * 4 * (index in found.odd)))
        fit = found.fit = Fit(
            self._means + [0.0] * added, self._variances + [JUMP] * added, self._rows
        )
        # By sample: the pull and precision of a feature that marks it alone, and its leverage.
        self._alone: list[tuple[float, float, list[float]]] = []
        for row, value, noise in self._rows:
            leverage = fit.leverage(row)
            explained = sum([leverage[i] * x for i, x in row]) / noise
            pull = (value - fit.value(row)) / noise
            self._alone.append((pull, (1 - explained) / noise, leverage))

    def improve(self, may_drift: bool) -> bool:
        found = self._found
        cliff_odds, cliff = max(self._cliffs(), default=(0.0, None))
        drift_odds, drift = max(self._drifts() if may_drift else (), default=(0.0, 0))
        strong_odds, strong = max(self._strong_effects(), default=(0.0, 0))
        odd = dict(self._odd_runs())
        best = max(cliff_odds, drift_odds, strong_odds, *odd.values())
        if best <= 0:
            return False
        if best == strong_odds:
            found.strong.add(strong)
        elif cliff and best == cliff_odds:
            found.cliffs.append(cliff)
        elif best == drift_odds:
            found.drift = drift
        else:
            found.odd.update(index for index, odds in odd.items() if odds > best / 3)
            return True
        found.odd.clear()  # they may have been its first signs
        return True

    def _cliffs(self) -> Iterator[tuple[float, Cliff]]:
        if len(self._found.cliffs) == MOST_CLIFFS:
            return
        depths = [sample.point.depth for sample in self._samples]
        order = sorted(range(len(depths)), key=depths.__getitem__, reverse=True)
        for above, odds, slower in self._steps(order, LEAST_CLIFF):
            low, high = depths[order[above]], depths[order[above - 1]]
            # A lone sample beside its neighbours is no cliff; many on both sides may well be.
            support = min(above, len(order) - above, 10)
            room = min(4.0, math.log2(high / max(low, SHALLOWEST_CLIFF)))
            if high > low and room > 0:
                odds += CLIFF_ODDS + math.log(max(room, 0.002 * support**2)) + BENEFIT_OF_DOUBT
                cliff = Cliff(low, high, len(order) - above, above)
                yield odds + (0 if slower else RISE_ODDS), cliff

    def _drifts(self) -> Iterator[tuple[float, int]]:
        if self._found.drift:
            return
        samples = self._samples
        for recent, odds, _ in self._steps(range(len(samples) - 1, -1, -1), LEAST_DRIFT):
            before = len(samples) - recent
            pause = samples[before].tick - samples[before - 1].tick
            # For a profile in use, one run is an odd run; the next will come soon enough.
            if pause >= (1 if recent > 1 else STALE):
                yield odds + DRIFT_ODDS + math.log(min(pause, 50)), before

    def _steps(self, order: Sequence[int], least: float) -> Iterator[tuple[int, float, bool]]:
        """Each n, the evidence that the first n of this order differ, and if they are slower."""
        pull = precision = 0.0
        marked = [0.0] * len(self._found.fit.mean)
        for count, index in enumerate(order[:-1], 1):
            features, _, noise = self._rows[index]
            own_pull, own_precision, leverage = self._alone[index]
            pull += own_pull
            precision += own_precision - 2 * sum(map(mul, leverage, marked)) / noise
            for i, x in features:
                marked[i] += x / noise
            if abs(pull) > least * (precision + 1 / JUMP):
                yield count, evidence(pull, precision, JUMP), pull > 0

    def _strong_effects(self) -> Iterator[tuple[float, int]]:
        fit = self._found.fit
        for feature, odds in STRONG_ODDS.items():
            if feature not in self._found.strong:
                prior = self._variances[feature]
                pull = (fit.mean[feature] - self._means[feature]) / prior
                precision = (1 - fit.covariance[feature][feature] / prior) / prior
                if abs(pull) > LEAST_CLIFF * (precision + 1 / JUMP):
                    yield evidence(pull, precision, JUMP) + odds + BENEFIT_OF_DOUBT, feature

    def _odd_runs(self) -> Iterator[tuple[int, float]]:
        for index, (pull, precision, _) in enumerate(self._alone):
            if index not in self._found.odd and pull * pull > precision * 4:
                yield index, evidence(pull, precision, JUMP) + ODD_RUN_ODDS
