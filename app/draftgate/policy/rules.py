"""Hard limits: pins, what a request requires, and the user's rules."""

from collections.abc import Mapping, Sequence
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

FEWEST_DRAFTED = 16  # tokens, before acceptance is judged
FIRST_REST = 50  # requests
LONGEST_REST = 800


def forbids(profile: Profile, depth: float, turn: int) -> str | None:
    """The rule that keeps a request this deep and on this turn off the profile, if any."""
    if profile.max_context is not None and depth > profile.max_context:
        return f"max_context: {profile.max_context}"
    if profile.turns == ("first" if turn else "follow-up"):
        return f"turns: {profile.turns}"
    return None


def allowed(
    profiles: Mapping[str, Profile],
    options: Sequence[Option],
    situation: Situation,
    usual_answer: float,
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
        options = [option for option in options if profiles[option.profile].baseline]
        reason = Reason.REQUIRED
        if not options:
            raise NoProfile(
                "this request needs speculation off, and no such profile can serve; "
                "enable `off`, or pin a profile"
            )
    depth = situation.context + min(usual_answer, situation.max_tokens or usual_answer)
    broken = [forbids(profiles[option.profile], depth, situation.turn) for option in options]
    left = [option for option, rule in zip(options, broken, strict=True) if rule is None]
    if not left:
        why = "; ".join(f"{o.profile} has {rule}" for o, rule in zip(options, broken, strict=True))
        raise NoProfile(f"the rules leave no profile for this request: {why}")
    if len(left) < len(options) and reason is Reason.BEST:
        reason = Reason.RULE
    return left, reason


@dataclass(slots=True)
class _Acceptance:
    drafted: float = 0.0
    accepted: float = 0.0
    rests_until: int = 0  # tick
    rest: int = FIRST_REST


class Rests:
    """`min_acceptance`: a profile rests in a band and turn where its drafts are refused.

    Acceptance can only be measured by running, so a rest ends, and each is longer than the last.
    """

    def __init__(self, profiles: Mapping[str, Profile]) -> None:
        self._profiles = profiles
        self._cells: dict[tuple[str, int, bool], _Acceptance] = {}

    def add(self, profile: str, situation: Situation, seen: Observation, tick: int) -> None:
        least = self._profiles[profile].min_acceptance
        if not (least and seen.drafted):
            return
        cell = self._cells.setdefault(_cell(profile, situation), _Acceptance())
        cell.drafted = cell.drafted * 0.7 + seen.drafted
        cell.accepted = cell.accepted * 0.7 + seen.accepted
        if cell.drafted < FEWEST_DRAFTED:
            return
        if cell.accepted >= least * cell.drafted:
            cell.rests_until, cell.rest = 0, FIRST_REST
        elif tick >= cell.rests_until:
            cell.drafted = cell.accepted = 0.0
            cell.rests_until, cell.rest = tick + cell.rest, min(LONGEST_REST, 2 * cell.rest)

    def awake(self, options: Sequence[Option], situation: Situation, tick: int) -> Sequence[Option]:
        """The options that are not resting, or all of them if none is left."""
        if not self._cells:
            return options
        cells = [self._cells.get(_cell(option.profile, situation)) for option in options]
        pairs = zip(options, cells, strict=True)
        return [o for o, cell in pairs if not cell or tick >= cell.rests_until] or options


def _cell(profile: str, situation: Situation) -> tuple[str, int, bool]:
    return profile, band_of(situation.context), situation.turn > 0


class Rules:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.profiles = {profile.name: profile for profile in profiles}
        self.rests = Rests(self.profiles)

    def allowed(
        self, situation: Situation, options: Sequence[Option], usual_answer: float, tick: int
    ) -> tuple[Sequence[Option], Reason]:
        options, reason = allowed(self.profiles, options, situation, usual_answer)
        awake = self.rests.awake(options, situation, tick)
        return awake, Reason.RULE if len(awake) < len(options) else reason

    def allowed_midway(
        self, situation: Situation, options: Sequence[Option], answer: float, tick: int
    ) -> list[Option]:
        """Where an answer may move to, if it is to be `answer` tokens long."""
        try:
            options, _ = self.allowed(situation, options, answer, tick)
        except NoProfile:
            return []
        return list(options)
