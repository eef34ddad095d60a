"""How long a pause must have lasted before idle work may begin.

A request that returns during idle work waits for a load, and for its prompt to be read again.
The longer a pause has lasted, the less likely it is to end soon.
"""

from collections.abc import Sequence
from typing import NamedTuple

from draftgate.search.jobs import Task
from draftgate.state.search import GainState

SHARE = 0.01  # of the time served, that requests may wait because of idle work
UNNOTICED = 0.5  # seconds of waits that are allowed before anything has been served
SECONDS_A_WAIT = 3.0  # each so many that a returning request would lose add one `idle_after`
MOST_WAITS = 7.0  # times `idle_after`, unless the budget is too small for the work
LONG_PAUSE = 7200.0  # seconds, after which the user has gone and work needs no budget
BREAK = 1800.0  # seconds, after which work that may gain much needs none

ONLY_A_PAUSE = "`idle_after` has to pass with no request"


class Wait(NamedTuple):
    seconds: float  # without a request
    why: str


def next_task(
    tasks: Sequence[Task], totals: GainState, idle_after: float, at_risk: float, idle: float
) -> tuple[Task, Wait] | None:
    """The first that may begin after `idle` seconds without a request, or else the soonest."""
    waits = [(task, _wait_for(task, totals, idle_after, at_risk)) for task in tasks]
    return min(waits, key=lambda pair: max(idle, pair[1].seconds), default=None)


def _wait_for(task: Task, totals: GainState, idle_after: float, at_risk: float) -> Wait:
    """`at_risk` is the seconds that a request would lose if it came at the worst moment."""
    budget = max(SHARE * totals.busy, UNNOTICED) - totals.idle_waits
    # One unlucky return can use up a new gateway's budget for days, before it has compared
    # anything. So the few tasks that may gain much go on until a second request has waited.
    has_second_try = task.may_gain_much and totals.held_up <= 1
    longest = max(BREAK if has_second_try else LONG_PAUSE, idle_after)
    if budget < 0:
        missing = totals.idle_waits / SHARE - totals.busy
        return Wait(
            longest,
            f"idle work has made requests wait {totals.idle_waits:.1f} s, over its budget of "
            f"{SHARE:.0%} of the time served; it goes on after {missing:,.0f} s more of "
            "serving, or after a long pause",
        )
    waits = 1 + at_risk / SECONDS_A_WAIT
    # Work that can wait leaves half of the budget to work that cannot.
    is_affordable = at_risk + (0 if task.urgent else SHARE * totals.busy / 2) <= budget
    # Only a large gain is worth a wait that the budget cannot pay for.
    waits = min(waits, MOST_WAITS) if is_affordable or task.may_gain_much else waits**2
    why = f"a request that came back during idle work would wait about {at_risk:.1f} s"
    why += "" if is_affordable or task.may_gain_much else ", which its budget cannot spare yet"
    why = why if waits >= 1.5 else ONLY_A_PAUSE
    return Wait(min(longest, idle_after * waits), why)
