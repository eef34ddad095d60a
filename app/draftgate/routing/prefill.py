"""Prefill speed: one curve for the model, and for each profile a factor on it.

Profiles share the curve because they see different depths. Fitted apart, the one that gets the
deep prompts would look slower at prefill.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from draftgate.routing import stored
from draftgate.routing.regression import Features, Fit

FEWEST_TOKENS = 8  # fewer measure only the overhead
SHORT, DEEP = 32, 32_768  # tokens, about where a small batch and a long context start to tell
KEPT_SAMPLES = 16
SURPRISE = 3.5  # standard deviations
WANDER = 0.005**2  # variance that a factor gains with each sample, so that old ones fade
# Log seconds per token: level, short prompts, depth, and other streams.
_MEANS = (math.log(1 / 500), 0.5, 0.2, 0.4)
_VARIANCES = (9.0, 0.25, 0.16, 0.16)
_FACTOR_VARIANCE = 0.1**2


class PrefillModel:
    def __init__(self, names: Sequence[str]) -> None:
        self._index = {name: index for index, name in enumerate(names, len(_MEANS))}
        self._fit = Fit(
            [*_MEANS, *[0.0] * len(names)], [*_VARIANCES, *[_FACTOR_VARIANCE] * len(names)]
        )
        self._samples: dict[str, deque[list[float]]] = {}
        self._last_surprise = dict.fromkeys(names, 0.0)
        self._noise = 0.1**2
        self.factors = dict.fromkeys(names, 1.0)
        self.measured = False

    def curve(self, tokens: float, cached: float, load: float = 1.0) -> float:
        """Seconds, before a profile's factor."""
        if tokens < 1:
            return 0.0
        level, short, deep, busy = self._fit.mean[:4]
        level += short * math.log1p(SHORT / tokens) + busy * math.log(load)
        return tokens * math.exp(min(10.0, level + deep * math.log1p((cached + tokens / 2) / DEEP)))

    def seconds(self, profile: str, tokens: float, cached: float, load: float = 1.0) -> float:
        return self.curve(tokens, cached, load) * self.factors[profile]

    def variance(self, profile: str, other: str) -> float:
        """Of the log of one profile's prefill time over the other's."""
        own, theirs, covariance = self._index[profile], self._index[other], self._fit.covariance
        both = covariance[own][own] + covariance[theirs][theirs]
        return max(0.0, both - 2 * covariance[own][theirs])

    def add(self, profile: str, tokens: float, cached: float, load: float, seconds: float) -> None:
        if tokens < FEWEST_TOKENS or not 1e-9 < seconds < 1e9:
            return
        fit, own = self._fit, self._index[profile]
        features: Features = [(0, 1.0), *enumerate(_conditions(tokens, cached, load), 1), (own, 1)]
        value = math.log(seconds / tokens)
        expected, unsure = fit.predict(features)
        error = value - expected
        noise = self._noise * (0.3 + 200 / tokens)
        squared = error * error / (unsure + noise)
        samples = self._samples.setdefault(profile, deque(maxlen=KEPT_SAMPLES))
        surprise = error if squared > SURPRISE**2 else 0.0
        if surprise and (len(samples) < 3 or surprise * self._last_surprise[profile] > 0):
            fit.covariance[own][own] += error * error
        else:
            share = noise / (unsure + noise)
            self._noise *= 1 + 0.1 * share * (min(squared, 9.0) - 1)
            self._noise = min(1.0, max(0.03**2, self._noise))
            noise += 100 * surprise * surprise
        self._last_surprise[profile] = surprise
        fit.covariance[0][0] += WANDER
        fit.covariance[own][own] += WANDER / 4
        fit.add(features, value, noise)
        samples.append([tokens, cached, load, seconds])
        if len(self._samples) < len(self._index):
            # A profile that has not run gets the benefit of the doubt.
            quickest = min(fit.mean[self._index[name]] for name in self._samples)
            for name, index in self._index.items():
                if name not in self._samples:
                    fit.mean[index] = quickest
        self.factors = {name: math.exp(min(20.0, fit.mean[i])) for name, i in self._index.items()}
        self.measured = True

    def add_bound(self, profile: str, tokens: int, cached: int, load: int, seconds: float) -> None:
        """A prefill that was given up before it had read so many tokens."""
        if seconds > self.seconds(profile, tokens, cached, load):
            self.add(profile, tokens / 2, cached, load, seconds)

    def export(self, profile: str) -> list[list[float]]:
        return list(self._samples.get(profile, ()))

    @staticmethod
    def checked(data: Any) -> list[list[float]]:
        """Stored rows, each the arguments of one `add`."""
        rows = stored.rows(data, "prefill", 4, limit=KEPT_SAMPLES)
        for tokens, cached, load, seconds in rows:
            stored.require(min(tokens, load) >= 1 and cached >= 0 and seconds > 1e-9, "prefill")
        return rows


def _conditions(tokens: float, cached: float, load: float) -> tuple[float, float, float]:
    return math.log1p(SHORT / tokens), math.log1p((cached + tokens / 2) / DEEP), math.log(load)
