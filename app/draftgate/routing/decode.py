"""What is known of one profile's decode speed: a bounded set of samples, and a fit to them."""

import math
from collections import Counter
from typing import Any, Self

from draftgate.routing import features as f
from draftgate.routing import stored
from draftgate.routing.regression import Features
from draftgate.routing.structure import Sample, explain

KEPT_SAMPLES = 72
LONGEST_REFIT_INTERVAL = 64
SURPRISE = 2.7  # standard deviations
STREAK = 4.5  # the same, for a fading sum of them
REVISION = 0.4  # in log speed
CONFIRMATION = 6  # runs
HALF_WEIGHT_AGE = 150  # requests
# A refit takes milliseconds, so a backend that surprises all the time cannot have one each time.
REFITS_SAVED = 12.0
REFITS_PER_SAMPLE = 0.1
# With a drafter and without: the variance of log speed between runs, until it has been measured,
# and the length of a run that is twice as noisy as a long one.
RUN_NOISE = {False: 0.25**2, True: 0.12**2}
SHORT_RUN = {False: 40, True: 14}
UNSEEN = 0.1  # variance, for each doubling of depth beyond those measured
LEAST_NOISE = 0.04**2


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
        self._shallowest, self._deepest = math.inf, 2048.0
        self._ran_first_turn = False
        self._unconfirmed = 0  # runs still needed to be sure of the latest drift
        self._until_refit = 0
        self._refits = REFITS_SAVED

    @property
    def token_noise(self) -> float:
        """What a run of n tokens adds to `noise`, times n."""
        return self.noise * SHORT_RUN[self.baseline]

    @property
    def is_unsettled(self) -> bool:
        """It seems to have drifted, but a few unlucky runs would look the same."""
        return self._unconfirmed > 0

    @property
    def handoff_effect(self) -> float:
        return self._structure.fit.mean[f.HANDED_OFF]

    @property
    def sharing_effect(self) -> float:
        """Of a second stream, on another backend."""
        return self._structure.fit.mean[f.PAIR] + self._structure.fit.mean[f.APART]

    def typical(self, point: f.Point, features: Features | None = None) -> float:
        """Log seconds per token. `features` spares encoding the point again."""
        fit = self._structure.fit
        value = fit.value(features or f.encode(point))
        for index, cliff in enumerate(self._structure.cliffs, f.COUNT):
            value += fit.mean[index] * cliff.share(point.depth)
        return value

    def predict(self, point: f.Point, features: Features) -> tuple[float, float]:
        """Log seconds per token, and the variance of that belief. Features come from `encode`."""
        fit, depth = self._structure.fit, point.depth
        unsure = self._doubt**2 / 4
        if not self.baseline:
            # All that is known may lie past a cliff, or on the wrong kind of turn.
            if depth < self._shallowest:
                unsure += UNSEEN * min(3.0, math.log2(self._shallowest / max(depth, f.KNOTS[0])))
            if not (point.follow_up or self._ran_first_turn):
                unsure += UNSEEN
        for index, cliff in enumerate(self._structure.cliffs, f.COUNT):
            share = cliff.share(depth)
            if share:
                features = [*features, (index, share)]
            thin = share / cliff.above**3 + (1 - share) / cliff.below**3
            unsure += fit.mean[index] ** 2 * (share * (1 - share) + thin / 6)
        value, variance = fit.predict(features)
        return value + 0.3 * self._doubt, min(1.0, variance + unsure)

    def risk_at(self, depth: float) -> float:
        """Log slowness to allow for a cliff at depths that have not been measured."""
        if self.baseline or depth <= self._deepest:
            return 0.0
        return UNSEEN * min(5.0, math.log2(depth / self._deepest))

    def add(self, sample: Sample) -> None:
        self._keep(sample)
        structure = self._structure
        features = structure.encode(sample.point)
        expected, variance = structure.fit.predict(features)
        error = (sample.value - expected) / math.sqrt(variance + self._noise_of(sample))
        self._streak = 0.8 * self._streak + error
        self._until_refit -= 1
        self._unconfirmed = max(0, self._unconfirmed - 1)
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
            structure.fit.add(features, sample.value, self._weighed(sample, sample.tick) * damping)
        self._moved += abs(self.typical(sample.point) - expected)
        if self._moved > REVISION:
            self.revision, self._moved = self.revision + 1, 0.0

    def _keep(self, sample: Sample) -> None:
        self.samples.append(sample)
        self._shallowest = min(self._shallowest, max(sample.point.depth, f.KNOTS[0]))
        self._deepest = max(self._deepest, sample.point.depth)
        self._ran_first_turn |= not sample.point.follow_up

    def _noise_of(self, sample: Sample) -> float:
        return self.noise + self.token_noise / sample.tokens + sample.extra_variance

    def _weighed(self, sample: Sample, now: int) -> float:
        fading = min(4.0, 1 + (now - sample.tick) / HALF_WEIGHT_AGE)
        return (self._noise_of(sample) + self.noise * sample.repeats / 3) * fading

    def _refit(self) -> None:
        self._thin()
        self._explain(drift=True)
        if self._structure.drift:
            self._unconfirmed = CONFIRMATION - (len(self.samples) - self._structure.drift)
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
        noises = [self._weighed(sample, self.samples[-1].tick) for sample in self.samples]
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
            "decode": [
                [*map(float, s.point), s.value, s.tokens, now - s.tick, s.repeats, s.extra_variance]
                for s in self.samples
            ],
        }

    @classmethod
    def restore(cls, data: Any, baseline: bool, now: int) -> Self:
        model = cls(baseline)
        for (noise,) in stored.rows(data, "noise", 1, limit=1):
            stored.require(LEAST_NOISE <= noise <= 1e4, "noise")
            model.noise = noise
        for row in stored.rows(data, "decode", 14, limit=KEPT_SAMPLES + LONGEST_REFIT_INTERVAL):
            value, tokens, age, repeats, extra_variance = row[9:]
            stored.require(
                tokens >= 1 and min(age, repeats, extra_variance) >= 0 and abs(value) < 99, "decode"
            )
            sample = Sample(
                _stored_point(row[:9]), value, tokens, now - int(age), repeats, extra_variance
            )
            model._keep(sample)
        model.samples.sort(key=lambda sample: sample.tick)
        if model.samples:
            model._refit()
        return model


def _stored_point(row: list[float]) -> f.Point:
    depth, follow_up, content, heat, images, load, apart, moved, mixed = row
    sound = min(depth, load) >= 1 and 0 <= apart <= 1 and heat == f.temperature_of(heat)
    sound &= content in range(len(f.CONTENTS))
    sound &= 0 <= mixed <= (0.5 if content in (f.PROSE, f.CODE) else 0)
    stored.require(sound, "decode")
    return f.Point(
        depth, follow_up > 0, int(content), heat, images > 0, load, apart, moved > 0, mixed
    )
