"""Whether a candidate's answer is one that `off` could have given.

Equal text is too much to ask. A drafter changes the size of the batches, and so the rounding, and
greedy answers then part ways wherever two tokens are about as likely. So `off` writes on from the
candidate's own text, and wherever it would have chosen another token, the two must be a near-tie.
"""

from collections.abc import Hashable, Mapping, Sequence

CHECKED_TOKENS = 512  # of each answer
STRETCH = 64  # tokens that `off` writes at a time; those past a difference are wasted
MOST_DIFFERENCES = 16  # that are looked into, in one answer
NEAR_TIE = 1.0  # in the log of probability; rounding moves a token by far less
RANKS = 20  # tokens that `off` is asked for at each place


def shared_length(own: Sequence[int], off: Sequence[int]) -> int:
    shortest = min(len(own), len(off))
    return next((place for place in range(shortest) if own[place] != off[place]), shortest)


def is_near_tie(token: Hashable, log_probabilities: Mapping[Hashable, float]) -> bool:
    """`log_probabilities` are those of the likeliest tokens on `off`, after the same text."""
    best = max(log_probabilities.values())
    return token in log_probabilities and best - log_probabilities[token] <= NEAR_TIE
