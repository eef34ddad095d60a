"""Hard limits: pins, what a request requires, and the user's rules."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftgate.policy.types import (
    NoProfile,
    Observation,
    Option,
    Profile,
    Reason,
    Situation,
    band_of,
)

FEWEST_DRAFTED = 16  # tokens; the acceptance of fewer is chance
KEPT = 0.7  # share of the counts that outlives each request, so that the last few decide
FIRST_REST, LONGEST_REST = 50, 800  # requests; it doubles, so that a lasting loser costs little


def forbids(profile: Profile, depth: float, turn: int) -> str | None:
    """The rule that keeps a request this deep and on this turn off the profile, if any."""
    if profile.max_context is not None and depth > profile.max_context:
        return f"max_context: {profile.max_context}"
    if profile.turns == ("first" if turn else "follow-up"):
        return f"turns: {profile.turns}"
    return None


@dataclass(slots=True)
class _Acceptance:
    drafted: float = 0.0
    accepted: float = 0.0
    rests_until: int = 0  # tick
    rest: int = FIRST_REST


class Rules:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.profiles = {profile.name: profile for profile in profiles}
        self._cells: dict[tuple[str, int, bool], _Acceptance] = {}

    def allowed(
        self, situation: Situation, options: Sequence[Option], usual_answer: float, tick: int
    ) -> tuple[Sequence[Option], Reason]:
        """The options that may serve, and the reason to give if that is just one."""
        if situation.pin is not None:
            pinned = [option for option in options if option.profile == situation.pin]
            if not pinned:
                raise NoProfile(f"the pinned profile {situation.pin!r} cannot serve now")
            return pinned, Reason.PINNED
        if not options:
            raise NoProfile("no profile can serve now")
        reason = Reason.BEST
        if situation.needs_baseline:
            options = [option for option in options if self.profiles[option.profile].baseline]
            reason = Reason.REQUIRED
            if not options:
                raise NoProfile(
                    "this request needs speculation off, and no such profile can serve; "
                    "enable `off`, or pin a profile"
                )
        depth = situation.context + min(usual_answer, situation.max_tokens or usual_answer)
        names = [option.profile for option in options]
        broken = {name: forbids(self.profiles[name], depth, situation.turn) for name in names}
        left = [option for option in options if not broken[option.profile]]
        if not left:
            why = "; ".join(f"{name} has {rule}" for name, rule in broken.items())
            raise NoProfile(f"the rules leave no profile for this request: {why}")
        awake = [o for o in left if not self._is_resting(o.profile, situation, tick)] or left
        if len(awake) < len(options) and reason is Reason.BEST:
            reason = Reason.RULE
        return awake, reason

    def observe(self, profile: str, situation: Situation, seen: Observation, tick: int) -> None:
        """`min_acceptance`: a profile rests in a band and turn where its drafts are refused.

        Acceptance can only be measured by running, so a rest ends, and each is longer.
        """
        least = self.profiles[profile].min_acceptance
        if not (least and seen.drafted):
            return
        cell = self._cells.setdefault(_cell(profile, situation), _Acceptance())
        cell.drafted = cell.drafted * KEPT + seen.drafted
        cell.accepted = cell.accepted * KEPT + seen.accepted
        if cell.drafted < FEWEST_DRAFTED:
            return
        if cell.accepted >= least * cell.drafted:
            cell.rests_until, cell.rest = 0, FIRST_REST
        elif tick >= cell.rests_until:
            cell.drafted = cell.accepted = 0.0
            cell.rests_until, cell.rest = tick + cell.rest, min(LONGEST_REST, 2 * cell.rest)

    def _is_resting(self, profile: str, situation: Situation, tick: int) -> bool:
        cell = self._cells.get(_cell(profile, situation))
        return cell is not None and tick < cell.rests_until


def _cell(profile: str, situation: Situation) -> tuple[str, int, bool]:
    return profile, band_of(situation.context), situation.turn > 0
