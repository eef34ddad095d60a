"""What decode speed depends on, and what is believed of it before any measurement.

The quantity modelled is the log of seconds per token, so effects add, and positive is slower.
"""

import math
from typing import NamedTuple

from draftgate.policy.types import Content, Situation

DEFAULT_TEMPERATURE = 0.8  # llama-server's
HOTTEST = 1.5  # a higher temperature counts as this one, since few drafts are kept at either
CONTENTS = tuple(Content)
# Tokens of context. Between two knots, and past the last, speed changes evenly with log depth.
KNOTS = (512, 2048, 8192, 32_768, 65_536)

# The index of each feature's weight.
LEVEL = 0
CONTENT = 1
FOLLOW_UP = CONTENT + len(CONTENTS)
TEMPERATURE = FOLLOW_UP + 1
IMAGES = TEMPERATURE + 1
HANDED_OFF = IMAGES + 1
PAIR = HANDED_OFF + 1
CROWD = PAIR + 1
APART = CROWD + 1
DEPTH = APART + 1
COUNT = DEPTH + len(KNOTS)

# Mean and standard deviation of each weight: with a drafter, then with speculation off.
_PRIORS = (
    ((-3.5, 4.0), (-3.5, 4.0)),  # level
    ((0.0, 0.15), (0.0, 0.03)),  # prose
    ((-0.2, 0.3), (0.0, 0.03)),  # code
    ((-0.3, 0.5), (0.0, 0.03)),  # edit
    ((-0.2, 0.3), (0.0, 0.03)),  # tool call
    ((0.0, 0.08), (0.0, 0.02)),  # follow-up
    ((0.05, 0.2), (0.0, 0.02)),  # temperature
    ((0.0, 0.25), (0.0, 0.05)),  # images
    ((0.03, 0.15), (0.0, 0.01)),  # handed off
    ((0.35, 0.4), (0.15, 0.15)),  # from one stream to two: without drafts, a batch is cheap
    ((0.35, 0.3), (0.2, 0.15)),  # each doubling after that
    ((0.0, 0.5), (0.0, 0.5)),  # the other streams are on another backend
    ((0.01, 0.05), (0.01, 0.03)),  # depth ramps
    ((0.02, 0.07), (0.02, 0.05)),
    ((0.04, 0.1), (0.04, 0.1)),
    ((0.04, 0.1), (0.04, 0.1)),
    ((0.06, 0.12), (0.06, 0.12)),
)
_RAMPS = [
    (DEPTH + index, math.log2(low), math.log2(high / low) if high else 0.0)
    for index, (low, high) in enumerate(zip(KNOTS, (*KNOTS[1:], 0), strict=True))
]


class Point(NamedTuple):
    """The conditions of one run."""

    depth: float  # tokens of context
    follow_up: bool = False
    content: int = 0  # index into CONTENTS
    temperature: float = DEFAULT_TEMPERATURE
    images: bool = False
    load: float = 1.0  # requests running on the box
    apart: float = 0.0  # share of the others that run on another backend
    handed_off: bool = False


def priors(baseline: bool) -> tuple[list[float], list[float]]:
    """Means and variances."""
    return [p[baseline][0] for p in _PRIORS], [p[baseline][1] ** 2 for p in _PRIORS]


def point_of(situation: Situation, depth: float, load: float = 1.0) -> Point:
    heat = situation.temperature
    if heat is None or math.isnan(heat):
        heat = DEFAULT_TEMPERATURE
    return Point(
        max(1.0, depth),
        situation.turn > 0,
        CONTENTS.index(situation.content),
        min(HOTTEST, max(0.0, heat)),
        situation.images,
        max(1.0, load),
    )


def encode(point: Point) -> list[tuple[int, float]]:
    depth, follow_up, content, temperature, images, load, apart, handed_off = point
    features = [(LEVEL, 1.0), (CONTENT + content, 1.0)]
    if follow_up:
        features.append((FOLLOW_UP, 1.0))
    if temperature != DEFAULT_TEMPERATURE:
        features.append((TEMPERATURE, temperature - DEFAULT_TEMPERATURE))
    if images:
        features.append((IMAGES, 1.0))
    if handed_off:
        features.append((HANDED_OFF, 1.0))
    if load > 1:
        doublings = math.log2(load)
        features.append((PAIR, min(doublings, 1.0)))
        if doublings > 1:
            features.append((CROWD, doublings - 1))
        if apart:
            features.append((APART, apart * min(doublings, 1.0)))
    octave = math.log2(depth)
    for index, start, width in _RAMPS:
        if octave <= start:
            break
        features.append((index, min(1.0, (octave - start) / width) if width else octave - start))
    return features
