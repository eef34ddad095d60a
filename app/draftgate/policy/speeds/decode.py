"""What is known of one profile's decode speed: a bounded set of samples, and a fit to them."""

import math
from collections import Counter
from typing import Any, Self

from draftgate.policy.speeds import features as f
from draftgate.policy.speeds.regression import Features
from draftgate.policy.speeds.structure import Sample, explain
from draftgate.state.speeds import DecodeRow, ProfileState

KEPT_SAMPLES = 72  # runs; a refit's time grows with them
KEPT_NEWEST = 12  # runs that are never thinned out, so that a drift shows in them
LONGEST_REFIT_INTERVAL = 64  # runs; between refits, each only updates the weights
SURPRISE = 2.7  # standard deviations, which chance exceeds in under 1% of runs
REVISION = 0.4  # in log speed; plans that rest on the fit are redone once it has moved so far
UNUSED = 0.0  # a column that the stored format has, and nothing reads
# A refit takes milliseconds, so a backend that surprises all the time cannot have one each time.
# It earns one for every ten runs, and may save up a dozen.
REFITS_PER_SAMPLE, REFITS_SAVED = 0.1, 12.0
# With a drafter and without: the variance of log speed between runs, until it has been measured,
# and the tokens of a run that is twice as noisy as a long one. A drafter's speed follows its text.
RUN_NOISE = {False: 0.25**2, True: 0.12**2}
SHORT_RUN = {False: 40, True: 14}
REPEAT_NOISE = 1 / 3  # more, for each earlier run of its conversation, which shares its text
LEAST_NOISE = 0.04**2  # variance; with less, any hiccup on a steady machine would be a surprise


class DecodeModel:
    def __init__(self, baseline: bool) -> None:
        self.baseline = baseline
        self.samples: list[Sample] = []
        self.noise = RUN_NOISE[baseline]
        self.revision = 0  # goes up when the fit has changed by much
        self._moved = math.inf  # since then
        self._structure = explain([], [], baseline)
        self._until_refit = 0
        self._refits = REFITS_SAVED

    @property
    def handoff_effect(self) -> float:
        return self._structure.fit.mean[f.HANDED_OFF]

    @property
    def sharing_effect(self) -> float:
        """Of a second stream, on another backend."""
        return self._structure.fit.mean[f.PAIR] + self._structure.fit.mean[f.APART]

    @property
    def collapses_past(self) -> float | None:
        """The depth of its first cliff that has at least two runs on each side."""
        cliffs = enumerate(self._structure.cliffs, f.COUNT)
        falls = [math.sqrt(c.low * c.high) for n, c in cliffs if self._structure.fit.mean[n] > 0]
        if not falls or len(self.samples) < 4:
            return None
        # A cliff's own counts are as old as the fit, which runs that agree with it do not renew.
        depths = sorted(sample.point.depth for sample in self.samples)
        return min([fall for fall in falls if depths[1] < fall < depths[-2]], default=None)

    def typical(self, point: f.Point, features: Features | None = None) -> float:
        """Log seconds per token. `features` spares encoding the point again."""
        return self._structure.value(point, features or f.encode(point))

    def predict(self, point: f.Point, features: Features) -> tuple[float, float]:
        """Log seconds per token, and the variance of that belief. Features come from `encode`."""
        fit, depth = self._structure.fit, point.depth
        unsure = 0.0
        for index, cliff in enumerate(self._structure.cliffs, f.COUNT):
            share = cliff.share(depth)
            if share:
                features = [*features, (index, share)]
            # The depth may be on either side, and a side with one sample may be an odd run.
            thin = share / cliff.above**3 + (1 - share) / cliff.below**3
            unsure += fit.mean[index] ** 2 * (share * (1 - share) + thin / 6)
        value, variance = fit.predict(features)
        return value, min(1.0, variance + unsure)

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)
        structure = self._structure
        features = structure.encode(sample.point)
        expected, variance = structure.fit.predict(features)
        error = (sample.value - expected) / math.sqrt(variance + self._noise_of(sample))
        self._until_refit -= 1
        self._refits = min(REFITS_SAVED, self._refits + REFITS_PER_SAMPLE)
        narrows_a_cliff = any(0 < cliff.share(sample.point.depth) < 1 for cliff in structure.cliffs)
        if (abs(error) > SURPRISE or narrows_a_cliff) and self._refits >= 1:
            self._refits -= 1
            self._refit()
        elif self._until_refit <= 0:
            self._refit()
        else:
            damping = max(1.0, (error / SURPRISE) ** 4)
            structure.fit.add(features, sample.value, self._weighed(sample) * damping)
        self._moved += abs(self.typical(sample.point) - expected)
        if self._moved > REVISION:
            self.revision, self._moved = self.revision + 1, 0.0

    def _noise_of(self, sample: Sample) -> float:
        return self.noise * (1 + SHORT_RUN[self.baseline] / sample.tokens) + sample.extra_variance

    def _weighed(self, sample: Sample) -> float:
        return self._noise_of(sample) + self.noise * REPEAT_NOISE * sample.repeats

    def _refit(self) -> None:
        self._thin()
        self._explain(drift=True)
        if self._structure.drift:
            self._demote(self._structure.drift, self._structure.drift_size)
            self._explain(drift=False)
        self._learn_noise()
        self._until_refit = min(len(self.samples), LONGEST_REFIT_INTERVAL)

    def _explain(self, *, drift: bool) -> None:
        noises = [self._weighed(sample) for sample in self.samples]
        self._structure = explain(self.samples, noises, self.baseline, drift=drift)

    def _learn_noise(self) -> None:
        """The prior counts as five runs, and no run as more than three standard deviations."""
        total, count = 5 * RUN_NOISE[self.baseline], 5.0
        for sample in self.samples:
            if not sample.extra_variance:
                error = sample.value - self.typical(sample.point)
                total += self.noise * min(error * error / self._noise_of(sample), 9.0)
                count += 1
        # A fit follows its own samples, so their errors understate the noise.
        fitted = min(6.0, (count - 5) / 2)
        self.noise = min(4.0, max(LEAST_NOISE, total / (count - fitted)))

    def _demote(self, count: int, change: float) -> None:
        """Samples from before a change still hint at the shape, less so if it was a big one."""
        for sample in self.samples[:count]:
            sample.value += change
            sample.extra_variance = min(
                1000.0, sample.extra_variance + change * change * max(1.0, count / 12)
            )

    def _thin(self) -> None:
        """Drop the oldest samples of the commonest conditions, so that rare ones stay known."""
        excess = len(self.samples) - KEPT_SAMPLES
        if excess <= 0:
            return
        edges = {depth for cliff in self._structure.cliffs for depth in cliff[:2]}
        newer: Counter[tuple[int, ...]] = Counter()
        ranks = []
        for index in reversed(range(len(self.samples))):
            point, extra_variance = self.samples[index].point, self.samples[index].extra_variance
            depth = int(max(point.depth, 256)).bit_length()
            kind = (depth, point.follow_up, point.content, round(math.log2(point.load)))
            newer[kind] += 1
            needed = index >= len(self.samples) - KEPT_NEWEST or point.depth in edges
            edges.discard(point.depth)
            ranks.append((0 if needed else newer[kind] + extra_variance, -index))
        dropped = {-negated for _, negated in sorted(ranks)[-excess:]}
        self.samples = [s for index, s in enumerate(self.samples) if index not in dropped]

    def export(self, now: int) -> dict[str, Any]:
        return {"noise": [[self.noise]], "decode": _rows(self.samples, now)}

    @classmethod
    def restore(cls, state: ProfileState, baseline: bool, now: int) -> Self:
        model = cls(baseline)
        for (noise,) in state.noise:
            model.noise = noise
        model.samples = sorted((_sample(row, now) for row in state.decode), key=lambda s: s.tick)
        if model.samples:
            model._refit()
        return model


def _rows(samples: list[Sample], now: int) -> list[list[float]]:
    return [
        [*map(float, s.point), UNUSED, s.value, s.tokens, now - s.tick, s.repeats, s.extra_variance]
        for s in samples
    ]


def _sample(row: DecodeRow, now: int) -> Sample:
    point, tick = f.Point(*row[:8]), now - int(row.age)
    return Sample(point, row.log_pace, row.tokens, tick, row.repeats, row.extra_variance)
