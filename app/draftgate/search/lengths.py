"""Predict other draft lengths from one: speed is tokens a step ÷ time a step."""

from dataclasses import dataclass
from typing import Self

USUAL_DRAFT_COST = 0.15  # where speculation off has not been timed


def tokens_a_step(chance: float, length: int) -> float:
    """Each drafted token is accepted with this chance if all before it were. One more is free."""
    return sum([chance**position for position in range(length + 1)])


def chance_from(tokens: float, length: int) -> float:
    """The inverse of `tokens_a_step`."""
    low, high = 0.0, 1.0
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if tokens_a_step(middle, length) < tokens else (low, middle)
    return low


@dataclass(frozen=True, slots=True)
class Curve:
    chance: float
    draft_cost: float  # the time that each drafted token adds to a step, in steps without drafts

    @classmethod
    def through(cls, length: int, acceptance: float, step_over_off: float | None) -> Self:
        """From one length's share of drafts accepted, and its time a step ÷ that of off."""
        cost = USUAL_DRAFT_COST if step_over_off is None else (step_over_off - 1) / length
        return cls(chance_from(1 + length * acceptance, length), max(0.0, cost))

    def speed(self, length: int) -> float:
        """As a multiple of speculation off."""
        return tokens_a_step(self.chance, length) / (1 + self.draft_cost * length)
