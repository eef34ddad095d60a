"""Bayesian linear regression over a few sparse features."""

import math
from collections.abc import Iterable, Sequence
from operator import mul

Features = Sequence[tuple[int, float]]  # (index, value), zeros left out
Row = tuple[Features, float, float]  # features, what was measured, and its noise variance


class Fit:
    """A normal belief about the weights: their mean and covariance."""

    __slots__ = ("covariance", "mean")

    def __init__(
        self, means: Sequence[float], variances: Sequence[float], rows: Iterable[Row] = ()
    ) -> None:
        precision = [[0.0] * len(means) for _ in means]
        for index, variance in enumerate(variances):
            precision[index][index] = 1 / variance
        pull = [mean / variance for mean, variance in zip(means, variances, strict=True)]
        for features, value, noise in rows:
            for i, x in features:
                weight, line = x / noise, precision[i]
                pull[i] += weight * value
                for j, z in features:
                    line[j] += weight * z
        self.covariance = _inverted(precision)
        self.mean: list[float] = [sum(map(mul, line, pull)) for line in self.covariance]

    def value(self, features: Features) -> float:
        mean, total = self.mean, 0.0
        for i, x in features:
            total += mean[i] * x
        return total

    def predict(self, features: Features) -> tuple[float, float]:
        """The mean and the variance."""
        mean, covariance = self.mean, self.covariance
        value = half = 0.0
        seen: list[tuple[int, float]] = []
        for feature in features:
            i, x = feature
            line = covariance[i]
            part = line[i] * x * 0.5
            for j, z in seen:
                part += line[j] * z
            seen.append(feature)
            half += part * x
            value += mean[i] * x
        return value, 2 * half if half > 0 else 0.0

    def leverage(self, features: Features) -> list[float]:
        """How each weight varies with the prediction for these features."""
        factors = [x for _, x in features]
        columns = zip(*[self.covariance[i] for i, _ in features], strict=True)
        return [sum(map(mul, column, factors)) for column in columns]

    def add(self, features: Features, value: float, noise: float) -> None:
        leverage = self.leverage(features)
        spread = noise + max(0.0, sum(leverage[i] * x for i, x in features))
        step = (value - self.value(features)) / spread
        linked = [(i, lever) for i, lever in enumerate(leverage) if lever]
        for i, lever in linked:
            self.mean[i] += lever * step
            gain, line = lever / spread, self.covariance[i]
            for j, other in linked:
                line[j] -= gain * other


def evidence(pull: float, precision: float, variance: float) -> float:
    """The log Bayes factor for one more feature, whose weight has this prior variance.

    `pull` is the feature's product with the weighted residuals, and `precision` the part of its
    own weighted square that the other features cannot explain.
    """
    precision = max(precision, 0.0)
    return (pull * pull / (precision + 1 / variance) - math.log1p(precision * variance)) / 2


def _inverted(matrix: list[list[float]]) -> list[list[float]]:
    """Gauss-Jordan in place. A precision matrix is positive definite, so no pivot is zero."""
    for k in range(len(matrix)):
        pivot = matrix[k][k]
        matrix[k][k] = 1.0
        top = matrix[k] = [a / pivot for a in matrix[k]]
        for i, line in enumerate(matrix):
            if i != k and (factor := line[k]):
                line[k] = 0.0
                matrix[i] = [a - factor * b for a, b in zip(line, top, strict=True)]
    return matrix
