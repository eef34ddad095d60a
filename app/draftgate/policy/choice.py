"""What was known at a decision. It travels with the Decision until its attempt ends."""

import math
from dataclasses import dataclass, field

from draftgate.policy.exploration import Trial
from draftgate.policy.patience import Window
from draftgate.policy.pricing import Quote, Quotes
from draftgate.policy.types import Decision, Progress, Reason, Snapshot


@dataclass(slots=True)
class Choice:
    quotes: Quotes
    chosen: Quote
    snapshot: Snapshot
    trial: Trial | None = None
    moves: int = 0  # of this answer, so far
    generated: int = 0  # before the latest
    left: dict[str, float] = field(default_factory=dict)  # the pace seen on each profile it left
    window: Window = field(default_factory=Window)
    stalled: Progress | None = None  # the prefill that was given up
    rival_pace: float = math.inf  # the fewest seconds a token that another profile might take

    def __post_init__(self) -> None:
        for quote in self.quotes.all:
            if quote is not self.chosen:
                pace = quote.pace if quote.known else quote.pace / 2
                pace = max(pace, self.left.get(quote.option.profile, 0.0))
                self.rival_pace = min(self.rival_pace, pace)

    def decision(self, reason: Reason) -> Decision:
        quotes, chosen = self.quotes, self.chosen
        return Decision(
            chosen.option.profile,
            reason,
            {quote.option.profile: quote.seconds for quote in quotes.all},
            round(quotes.tokens),
            chosen.reread,
            self,
        )


def choice_of(decision: Decision) -> Choice | None:
    choice = decision.choice
    if isinstance(choice, Choice) and choice.chosen.option.profile == decision.profile:
        return choice
    return None
