"""Drive a Router by hand, for cases that a scenario file cannot describe."""

from itertools import count
from random import Random

from draftgate.policy.router import Router
from draftgate.policy.types import (
    Observation,
    Option,
    Profile,
    Progress,
    Reason,
    Situation,
    Snapshot,
)

PROFILES = (Profile("draft"), Profile("off", baseline=True))
_conversations = count(1)


def ask(context=200, **fields):
    return Situation(next(_conversations), context, **fields)


def pool(*names, **fields):
    """Each profile resident on a backend of its own."""
    return Snapshot(0.0, [Option(name, name) for name in names or ("draft", "off")], **fields)


def one_process(resident, other, *, held=(), handoff=True):
    options = [
        Option(resident, resident, handoff=handoff),
        Option(other, other, resident=False, handoff=handoff, evicts=(resident,)),
    ]
    return Snapshot(0.0, sorted(options, key=lambda option: option.profile), held=held)


def run_at(speed, situation, tokens=300, prefill=700, **fields):
    return Observation(
        situation.context, 0, situation.context / prefill, tokens, (tokens - 1) / speed, **fields
    )


def cliff(profile, situation):
    return 41 if profile == "off" else 71 if situation.context < 4096 else 20


def tuned(speed, profiles=PROFILES, depths=(1900, 3950, 8000, 16_000), **options):
    router = Router(profiles, **options)
    for profile in profiles:
        for depth in sorted(depths * 3):
            situation = ask(depth)
            router.seed(
                profile.name, situation, run_at(speed(profile.name, situation), situation, 128)
            )
    return router


class Box:
    """Serves single turns at `speed(profile, situation)`, reviewed four times a second."""

    def __init__(self, speed, profiles=PROFILES, *, router=None, noise=0.0, seed=0, prefill=700):
        self.speed, self.noise = speed, noise
        self.router = router or Router(profiles)
        self.snapshot = pool(*(profile.name for profile in profiles))
        self.prefill = prefill
        self.seconds = 0.0
        self._random = Random(seed)

    def serve(self, situation, tokens=300, **fields):
        """Returns the decision that the request started on."""
        first = decision = self.router.decide(situation, self.snapshot)
        while decision:
            self.router.begin(situation, decision)
            speed = self.speed(decision.profile, situation)
            speed *= self._random.lognormvariate(0, self.noise)
            done, move = self._generate(situation, decision, speed, tokens)
            seen = run_at(speed, situation, done, self.prefill, finished=not move, **fields)
            self.router.observe(situation, decision, seen)
            self.seconds += seen.prefill_seconds + seen.decode_seconds
            decision, tokens = move, tokens - done
        return first

    def _generate(self, situation, decision, speed, tokens):
        read = situation.context
        for quarter in count(1):
            if (done := 1 + int(speed * quarter / 4)) >= tokens:
                break
            progress = Progress(read / self.prefill, read, read, done, quarter / 4)
            if move := self.router.review(situation, decision, progress, self.snapshot):
                return done, move
        return tokens, None


def settled(decisions):
    """The profiles that requests other than trials started on."""
    return {decision.profile for decision in decisions if decision.reason is not Reason.EXPLORE}


def trials(decisions):
    return sum(decision.reason is Reason.EXPLORE for decision in decisions)
