"""How fast each config truly is, and how one run departs from that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from draftgate.bench.simulator import head
from draftgate.bench.simulator.scenario import OFF, ProfileSpeeds, Scenario, SpeedRow
from draftgate.bench.simulator.workload import Dice, Request
from draftgate.search import Candidate

# Standard deviations in the log, set by a trace of 272 requests on an RTX 5090.
STEP_NOISE = 0.03  # of time a step
TEXT_NOISE = 0.33  # of how often a draft is refused, between requests
SAMPLING_NOISE = 0.5  # of the tokens in one step
# What a drafter reports where its table gives only speeds.
TABLE_LENGTH, TABLE_TOKENS = 8, 3.0
NGRAM_LENGTH, NGRAM_TOKENS = 1, 1.01


class Luck(NamedTuple):
    """Of one run."""

    time: float  # a factor on its mean
    tokens: float = 1.0  # a step
    length: int = 0

    def drafts(self, generated: int) -> tuple[int, int]:
        """Tokens drafted, and accepted."""
        steps = generated / self.tokens
        return round(steps * self.length), round(generated - steps)


class Speeds:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario, self._seed = scenario, seed
        self._tables = dict(scenario.profiles)
        self._drafts: dict[str, tuple[int, list[float]]] = {}  # length; tokens a step, prose first

    def table(self, name: str) -> ProfileSpeeds:
        if name not in self._tables:
            config = head.config_named(name)
            assert config
            self._tables[name] = self._derived(name, config)
        return self._tables[name]

    def cell(self, config: Candidate, code: bool) -> head.Cell:
        reported = self._scenario.head
        assert reported
        off = self._tables[OFF].speed(0, False, code, 1, 0)
        if config.length is None:
            return head.Cell(off * head.NGRAM_ALONE, NGRAM_TOKENS, True)
        lengths, accepted = reported.lengths, reported.accepted
        if reported.prose and not code:
            lengths, accepted = reported.prose, {}
        plain = head.length_cell(off, lengths, accepted, config.length, self._seed)
        factor = head.variant_factor(reported.p_min, config, self._seed)
        return head.Cell(plain.speed * factor, plain.tokens, plain.reported and config.is_plain)

    def _derived(self, name: str, config: Candidate) -> ProfileSpeeds:
        prose, code = self.cell(config, False), self.cell(config, True)
        self._drafts[name] = config.length or NGRAM_LENGTH, [prose.tokens, code.tokens]
        rows = SpeedRow(speed=prose.speed), SpeedRow(speed=code.speed, content="code")
        reported = self._scenario.head
        return ProfileSpeeds(
            decode=rows, prefill=reported.prefill if reported and config.length else None
        )

    def best_config(self, requests: Sequence[Request]) -> str:
        """Of all that the head allows, the one that decodes these answers soonest."""
        tokens = [sum([r.answer for r in requests if r.code == code]) for code in (False, True)]

        def seconds(name: str) -> float:
            speeds = [self.table(name).speed(0, False, code, 1, 0) for code in (False, True)]
            return sum([count / speed for count, speed in zip(tokens, speeds, strict=True)])

        return min(map(head.name_of, head.all_configs()), key=seconds)

    def luck(self, name: str, request: Request, replay: Dice | None = None) -> Luck:
        """A replay has its request's text, but is sampled anew."""
        dice = replay or request.dice
        step = _around_one(STEP_NOISE, dice.step)
        if name in self._scenario.profiles:
            time = request.luck[name]
            if name == OFF:
                return Luck(time * step if replay else time)
            if replay:
                time *= _around_one(_sampling(request.answer, TABLE_TOKENS), dice.sampling)
            tokens = min(TABLE_LENGTH + 1, max(1.0, TABLE_TOKENS / time))
            return Luck(time * step if replay else time, tokens, TABLE_LENGTH)
        self.table(name)
        length, by_content = self._drafts[name]
        usual = by_content[request.code]
        if usual == NGRAM_TOKENS:
            return Luck(step * request.luck[OFF], usual, length)
        slower = _around_one(TEXT_NOISE * head.sensitivity(usual, length), request.hardness)
        slower *= _around_one(_sampling(request.answer, usual), dice.sampling)
        tokens = min(length + 1, max(1.0, usual / slower))
        return Luck(step * usual / tokens, tokens, length)


def _sampling(answer: int, tokens_a_step: float) -> float:
    return SAMPLING_NOISE / math.sqrt(1 + answer / tokens_a_step)


def _around_one(spread: float, draw: float) -> float:
    return math.exp(spread * draw - spread**2 / 2)
