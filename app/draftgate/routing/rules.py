"""Hard limits: pins, what a request requires, and the user's rules."""

from collections.abc import Mapping, Sequence

from draftgate.routing.types import NoProfile, Option, Profile, Reason, Situation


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
