"""What is known of one profile's decode speed: a bounded set of samples, and a fit to them."""

import math
from collections import Counter
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, Self

from draftgate.policy import stored
from draftgate.policy.speeds import features as f
from draftgate.policy.speeds.regression import Features
from draftgate.policy.speeds.structure import Sample, Structure, explain

KEPT_SAMPLES = 72
LONGEST_REFIT_INTERVAL = 64
SURPRISE = 2.7  # standard deviations
STREAK = 4.5  # the same, for a fading sum of them
STREAK_KEPT = 0.8
ODD_RUN_WEIGHT = 0.3  # in predictions, until the next run tells whether it was alone
REVISION = 0.4  # in log speed
EPISODE = 12  # runs; the earlier fit is one to two of these old
SETBACK = 0.25  # in log time; less may be noise
RECOVERY = 3  # runs as fast as before a setback, that show it to have passed
LONG_RUN = 256  # runs
SHALLOW = 1024  # tokens
UNUSED = 0.0  # a column that the stored format has, and nothing reads
# A refit takes milliseconds, so a backend that surprises all the time cannot have one each time.
REFITS_SAVED = 12.0
REFITS_PER_SAMPLE = 0.1
# With a drafter and without: the variance of log speed between runs, until it has been measured,
# and the length of a run that is twice as noisy as a long one.
RUN_NOISE = {False: 0.25**2, True: 0.12**2}
SHORT_RUN = {False: 40, True: 14}
REPEAT_NOISE = 1 / 3  # more, for each earlier run of its conversation, which shares its text
LEAST_NOISE = 0.04**2

_Kind = tuple[int, bool, int]


class _Copy(NamedTuple):
    samples: list[Sample]
    structure: Structure
    noise: float


class DecodeModel:
    def __init__(self, baseline: bool) -> None:
        self.baseline = baseline
        self.samples: list[Sample] = []
        self.noise = RUN_NOISE[baseline]
        self.revision = 0  # goes up when the fit has changed by much
        self._moved = math.inf  # since then
        self._structure = explain([], [], baseline)
        self._doubt = 0.0  # by how much the latest run was odd: the next tells whether it was alone
        self._streak = 0.0
        self._long_run: dict[_Kind, tuple[int, float]] = {}  # runs, and their plain mean
        # The fit as it was a while ago, and the one that will take its place.
        self._earlier: _Copy | None = None
        self._latest: _Copy | None = None
        self._until_copy = EPISODE
        self._recovered: list[Sample] = []
        self._until_refit = 0
        self._refits = REFITS_SAVED

    @property
    def token_noise(self) -> float:
        """What a run of n tokens adds to `noise`, times n."""
        return self.noise * SHORT_RUN[self.baseline]

    @property
    def handoff_effect(self) -> float:
        return self._structure.fit.mean[f.HANDED_OFF]

    @property
    def sharing_effect(self) -> float:
        """Of a second stream, on another backend."""
        return self._structure.fit.mean[f.PAIR] + self._structure.fit.mean[f.APART]

    @property
    def collapses_past(self) -> float | None:
        """The depth of its first fall that both sides bear out."""
        cliffs = enumerate(self._structure.cliffs, f.COUNT)
        falls = [math.sqrt(c.low * c.high) for n, c in cliffs if self._structure.fit.mean[n] > 0]
        if not falls or len(self.samples) < 4:
            return None
        # A cliff's own counts are as old as the fit, which runs that agree with it do not renew.
        depths = sorted(sample.point.depth for sample in self.samples)
        return min([fall for fall in falls if depths[1] < fall < depths[-2]], default=None)

    def long_run(self, point: f.Point) -> float | None:
        """Log seconds per token in such situations, with no drift erasing the past."""
        found = self._long_run.get(_kind(point))
        return found[1] if found else None

    def typical(self, point: f.Point, features: Features | None = None) -> float:
        """Log seconds per token. `features` spares encoding the point again."""
        return self._structure.value(point, features or f.encode(point))

    def predict(self, point: f.Point, features: Features) -> tuple[float, float]:
        """Log seconds per token, and the variance of that belief. Features come from `encode`."""
        fit, depth = self._structure.fit, point.depth
        unsure = self._doubt**2 / 4
        for index, cliff in enumerate(self._structure.cliffs, f.COUNT):
            share = cliff.share(depth)
            if share:
                features = [*features, (index, share)]
            thin = share / cliff.above**3 + (1 - share) / cliff.below**3
            unsure += fit.mean[index] ** 2 * (share * (1 - share) + thin / 6)
        value, variance = fit.predict(features)
        return value + ODD_RUN_WEIGHT * self._doubt, min(1.0, variance + unsure)

    def add(self, sample: Sample) -> None:
        if setback := self.setback(sample.point):
            as_before = sample.value < self.typical(sample.point) - setback / 2
            self._recovered = [*self._recovered, replace(sample)] if as_before else []
        if len(self._recovered) < RECOVERY:
            self._add(sample)
            return
        recovered = self._recovered
        self.go_back()
        for run in recovered:
            self._add(run)

    def _add(self, sample: Sample) -> None:
        self._keep(sample)
        structure = self._structure
        features = structure.encode(sample.point)
        expected, variance = structure.fit.predict(features)
        error = (sample.value - expected) / math.sqrt(variance + self._noise_of(sample))
        self._streak = STREAK_KEPT * self._streak + error
        self._until_refit -= 1
        self._refits = min(REFITS_SAVED, self._refits + REFITS_PER_SAMPLE)
        news = (
            abs(error) > SURPRISE
            or abs(self._streak) > STREAK
            or error * self._doubt > abs(self._doubt)
            or any(0 < cliff.share(sample.point.depth) < 1 for cliff in structure.cliffs)
        )
        self._doubt = 0.0
        if news and self._refits >= 1:
            self._refits -= 1
            self._refit()
        elif self._until_refit <= 0:
            self._refit()
        else:
            damping = max(1.0, (error / SURPRISE) ** 4)
            structure.fit.add(features, sample.value, self._weighed(sample) * damping)
        self._moved += abs(self.typical(sample.point) - expected)
        self._until_copy -= 1
        if not self._until_copy:
            self._earlier, self._latest = self._latest, self._copy()
            self._until_copy = EPISODE
        if self._moved > REVISION:
            self.revision, self._moved = self.revision + 1, 0.0

    def setback(self, point: f.Point) -> float:
        """How much slower, in the log, its latest runs have made it seem. That may pass."""
        if self._earlier is None:
            return 0.0
        features = f.encode(point)
        slower = self.typical(point, features) - self._earlier.structure.value(point, features)
        return slower if slower > SETBACK else 0.0

    def go_back(self) -> None:
        """Forget the latest runs, as an episode."""
        if self._earlier:
            self.samples = [replace(sample) for sample in self._earlier.samples]
            self._latest, self._until_copy = self._earlier, EPISODE
            self.revision, self._doubt, self._recovered = self.revision + 1, 0.0, []
            self.noise = self._earlier.noise
            self._refit()

    def _copy(self) -> _Copy:
        structure = Structure(copy(self._structure.fit), self._structure.cliffs)
        structure.fit.mean = list(structure.fit.mean)
        return _Copy([replace(sample) for sample in self.samples], structure, self.noise)

    def _keep(self, sample: Sample) -> None:
        self.samples.append(sample)
        runs, mean = self._long_run.get(kind := _kind(sample.point), (0, 0.0))
        runs = min(runs + 1, LONG_RUN)
        self._long_run[kind] = runs, mean + (sample.value - mean) / runs

    def _noise_of(self, sample: Sample) -> float:
        return self.noise + self.token_noise / sample.tokens + sample.extra_variance

    def _weighed(self, sample: Sample) -> float:
        return self._noise_of(sample) + self.noise * REPEAT_NOISE * sample.repeats

    def _refit(self) -> None:
        self._thin()
        self._explain(drift=True)
        if self._structure.drift:
            self._demote(self._structure.drift, self._structure.drift_size)
            self._explain(drift=False)
        structure, samples = self._structure, self.samples
        errors = [s.value - structure.fit.value(structure.encode(s.point)) for s in samples]
        if len(samples) - 1 in structure.odd:
            self._doubt = errors[-1]
        self._learn_noise(errors)
        self._streak = 0.0
        self._until_refit = min(len(samples), LONGEST_REFIT_INTERVAL)

    def _explain(self, *, drift: bool) -> None:
        noises = [self._weighed(sample) for sample in self.samples]
        self._structure = explain(self.samples, noises, self.baseline, drift=drift)

    def _learn_noise(self, errors: list[float]) -> None:
        usual = RUN_NOISE[self.baseline]
        total, count = 5 * usual, 5.0
        for sample, error in zip(self.samples, errors, strict=True):
            if not sample.extra_variance:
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
            needed = index >= len(self.samples) - 12 or point.depth in edges
            edges.discard(point.depth)
            ranks.append((0 if needed else newer[kind] + extra_variance, -index))
        dropped = {-negated for _, negated in sorted(ranks)[-excess:]}
        self.samples = [s for index, s in enumerate(self.samples) if index not in dropped]

    def export(self, now: int) -> dict[str, Any]:
        return {
            "noise": [[self.noise]],
            "decode": _rows(self.samples, now),
            "earlier": _rows(self._earlier.samples if self._earlier else [], now),
        }

    @classmethod
    def restore(cls, data: Any, baseline: bool, now: int) -> Self:
        model = cls(baseline)
        for (noise,) in stored.rows(data, "noise", 1, limit=1):
            stored.require(LEAST_NOISE <= noise <= 1e4, "noise")
            model.noise = noise
        # Older releases stored no earlier fit.
        if "earlier" in data and (earlier := _samples(data, "earlier", now)):
            model.samples = earlier
            model._explain(drift=False)
            model._earlier = model._latest = model._copy()
            model.samples, model._structure = [], explain([], [], baseline)
        for sample in _samples(data, "decode", now):
            model._keep(sample)
        if model.samples:
            model._refit()
        return model


def _rows(samples: list[Sample], now: int) -> list[list[float]]:
    return [
        [*map(float, s.point), UNUSED, s.value, s.tokens, now - s.tick, s.repeats, s.extra_variance]
        for s in samples
    ]


def _samples(data: Any, key: str, now: int) -> list[Sample]:
    samples = []
    for row in stored.rows(data, key, 14, limit=KEPT_SAMPLES + LONGEST_REFIT_INTERVAL):
        value, tokens, age, repeats, extra_variance = row[9:]
        sound = tokens >= 1 and min(age, repeats, extra_variance) >= 0 and abs(value) < 99
        stored.require(sound, key)
        point = _stored_point(row[:8])
        samples.append(Sample(point, value, tokens, now - int(age), repeats, extra_variance))
    return sorted(samples, key=lambda sample: sample.tick)


def _kind(point: f.Point) -> _Kind:
    """Situations that are alike: each band of depth is four times the last."""
    return int(max(point.depth, SHALLOW)).bit_length() // 2, point.follow_up, point.content


def _stored_point(row: list[float]) -> f.Point:
    depth, follow_up, content, heat, images, load, apart, moved = row
    sound = min(depth, load) >= 1 and 0 <= apart <= 1 and heat == f.temperature_of(heat)
    stored.require(sound and content in range(len(f.CONTENTS)), "decode")
    return f.Point(depth, follow_up > 0, int(content), heat, images > 0, load, apart, moved > 0)
