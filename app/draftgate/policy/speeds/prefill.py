"""Prefill speed: one curve for the model, and for each profile a factor on it.

Profiles share the curve because they see different depths. Fitted apart, the one that gets the
deep prompts would look slower at prefill.
"""

import math
from collections import deque
from collections.abc import Sequence
from operator import mul

from draftgate.policy.speeds.regression import Features, Fit
from draftgate.policy.types import Observation

FEWEST_TOKENS = 8  # fewer measure only the overhead
# Tokens that take as long as a request's fixed cost, on a CPU and on a fast GPU.
CPU_OVERHEAD, GPU_OVERHEAD = 32, 512
DEEP = 32_768  # tokens, about where a long context starts to tell
KEPT_SAMPLES = 16  # of each profile; enough to fit the curve again after a restart
SETTLED = 3  # samples of a profile, after which one surprise does not change its factor
SURPRISE = 3.5  # standard deviations; a prefill is steady, but for stalls
MILD = math.log(2.2)  # in log time; a worse slowing may be one profile's collapse
WANDER = 0.005**2  # variance that a factor gains with each sample, so that old ones fade
# Priors, in log seconds per token: level, the two overheads, depth, and other streams.
_MEANS = (math.log(1 / 500), 0.3, 0.3, 0.2, 0.4)
_VARIANCES = (9.0, 0.25, 0.25, 0.16, 0.16)
_FACTOR_VARIANCE = 0.1**2  # in log time: most drafters slow a prefill by about a tenth


class PrefillModel:
    def __init__(self, names: Sequence[str]) -> None:
        self._index = {name: index for index, name in enumerate(names, len(_MEANS))}
        self._fit = Fit(
            [*_MEANS, *[0.0] * len(names)], [*_VARIANCES, *[_FACTOR_VARIANCE] * len(names)]
        )
        self._samples: dict[str, deque[list[float]]] = {}
        self._last_surprise = dict.fromkeys(names, 0.0)
        self._latest: str | None = None  # the last profile to read as expected
        self._noise = 0.1**2
        self.factors = dict.fromkeys(names, 1.0)
        self.measured = False

    def curve(self, tokens: float, cached: float, load: float = 1.0) -> float:
        """Seconds, before a profile's factor."""
        if tokens < 1:
            return 0.0
        mean = self._fit.mean
        level = mean[0] + sum(map(mul, mean[1:], _conditions(tokens, cached, load)))
        return tokens * math.exp(min(10.0, level))

    def seconds(self, profile: str, tokens: float, cached: float, load: float = 1.0) -> float:
        return self.curve(tokens, cached, load) * self.factors[profile]

    def slower_by(self, profile: str, seen: Observation) -> float | None:
        """A lone prefill over what was expected, in the log. None where that tells nothing."""
        tokens, seconds = seen.prompt_tokens, seen.prefill_seconds
        if not _is_timed(tokens, seconds) or len(self._samples.get(profile, ())) < SETTLED:
            return None
        return math.log(seconds / max(1e-9, self.seconds(profile, tokens, seen.cached_tokens)))

    def add(self, profile: str, tokens: float, cached: float, load: float, seconds: float) -> None:
        if not _is_timed(tokens, seconds):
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
        if surprise and (len(samples) < SETTLED or surprise * self._last_surprise[profile] > 0):
            # A mild change under the profile in use is the machine's, and so holds for all.
            is_shared = len(samples) >= SETTLED and profile == self._latest and abs(error) < MILD
            changed = 0 if is_shared else own
            fit.covariance[changed][changed] += error * error
        else:
            share = noise / (unsure + noise)
            self._noise *= 1 + 0.1 * share * (min(squared, 9.0) - 1)
            self._noise = min(1.0, max(0.03**2, self._noise))
            noise += 100 * surprise * surprise
        self._last_surprise[profile] = surprise
        self._latest = profile if not surprise else self._latest
        fit.covariance[0][0] += WANDER
        fit.covariance[own][own] += WANDER / 4
        fit.add(features, value, noise)
        samples.append([tokens, cached, load, seconds])
        self.factors = {name: math.exp(min(20.0, fit.mean[i])) for name, i in self._index.items()}
        self.measured = True

    def add_bound(self, profile: str, tokens: int, cached: int, load: int, seconds: float) -> None:
        """A prefill that was given up before it had read so many tokens."""
        if seconds > self.seconds(profile, tokens, cached, load):
            self.add(profile, tokens / 2, cached, load, seconds)

    def export(self, profile: str) -> list[list[float]]:
        return list(self._samples.get(profile, ()))


def _is_timed(tokens: float, seconds: float) -> bool:
    return tokens >= FEWEST_TOKENS and 1e-9 < seconds < 1e9


def _conditions(tokens: float, cached: float, load: float) -> tuple[float, ...]:
    overheads = math.log1p(CPU_OVERHEAD / tokens), math.log1p(GPU_OVERHEAD / tokens)
    return *overheads, math.log1p((cached + tokens / 2) / DEEP), math.log(load)
