"""Conversations of a set length, none of which repeats another.

A drafter that remembers earlier requests would shine on a repeated prompt, so each run has its own
passage and its own task. Every profile gets the same ones.
"""

import random
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from draftgate.bench.tune.filler import Filler, passage
from draftgate.bench.tune.grid import Step
from draftgate.routing.types import Content

MARGIN = 48  # for the template's marks around two more messages
_ROUNDS = 6

_PEOPLE = (
    "a ferry pilot", "a beekeeper", "two rival bakers", "a night nurse", "a retired judge",
    "a mapmaker", "a piano tuner", "a young shepherd", "a customs officer", "a travelling dentist",
    "a glassblower",
)  # fmt: skip
_EVENTS = (
    "a flood", "a lost letter", "an eclipse", "a long strike", "a wedding", "an old debt",
    "a hard winter", "a stranger's visit", "a fire at the market", "an election", "a shipwreck",
    "a sudden fortune",
)  # fmt: skip
_PROGRAMS = (
    "a command-line tool", "a SQLite-backed store", "an HTTP service", "a scheduler",
    "a file parser", "a search index", "a report generator", "a simulator", "an event log",
    "a validation library",
)  # fmt: skip
_SUBJECTS = (
    "library loans", "train timetables", "chess games", "weather readings", "invoices", "recipes",
    "parking permits", "lab samples", "music playlists", "warehouse stock", "exam grades",
    "tide tables",
)  # fmt: skip
_SUFFIXES = ("_v2", "_old", "_impl", "_safe", "_next", "_core")

Messages = list[dict[str, str]]


@dataclass(frozen=True, slots=True)
class Conversation:
    opening: str
    follow_up: str

    def first_turn(self) -> Messages:
        return [{"role": "user", "content": self.opening}]

    def second_turn(self, answer: str) -> Messages:
        reply = {"role": "assistant", "content": answer}
        return [*self.first_turn(), reply, {"role": "user", "content": self.follow_up}]


@dataclass(frozen=True, slots=True)
class Writer:
    filler: Filler
    count: Callable[[str], Awaitable[int]]  # the model's own tokenizer
    template_tokens: int
    answer_tokens: int

    async def conversation(self, step: Step, variant: int) -> Conversation:
        """Both turns and their answers end just short of the step's depth."""
        seed = f"{step} {variant}"
        task = await self._task(step.content, f"{seed} first")
        follow_up = await self._task(step.content, f"{seed} second")
        nonce = f"{secrets.token_hex(6)}\n\n"  # first, so that no cache holds any of the prompt
        room = step.depth - 2 * self.answer_tokens - self.template_tokens - MARGIN
        room -= await self.count(f"{nonce}\n\n{task}\n\n{follow_up}")
        pieces = self.filler.prose if step.content is Content.PROSE else self.filler.code
        return Conversation(f"{nonce}{await self._cut(pieces, room, seed)}\n\n{task}", follow_up)

    async def _task(self, content: Content, seed: str) -> str:
        pick = random.Random(seed).choice
        if content is Content.PROSE:
            return (
                f"Now for something else. Tell a long story about {pick(_PEOPLE)} and "
                f"{pick(_EVENTS)}, in at least two thousand words. Begin with the first scene."
            )
        if content is Content.CODE:
            return (
                f"Now write a long, complete Python program: {pick(_PROGRAMS)} for "
                f"{pick(_SUBJECTS)}, with classes and tests. Answer with code only."
            )
        block = await self._cut(self.filler.code, self.answer_tokens * 5 // 4, seed)
        return (
            f"```\n{block}\n```\n\nRepeat this last block in full, with {pick(_SUFFIXES)} added "
            "to the first name that it defines and all else unchanged. Answer with the block only."
        )

    async def _cut(self, pieces: Sequence[str], tokens: int, seed: str) -> str:
        """The longest passage found that has at most `tokens`."""
        best, characters = "", 4 * tokens
        slack = max(tokens // 200, 4)
        for attempt in range(2 * _ROUNDS if tokens > slack else 0):
            text = passage(pieces, characters, seed)
            found = max(await self.count(text), 1)
            if found <= tokens:
                best = max(best, text, key=len)
            if 0 <= tokens - found <= 2 * slack or (best and attempt >= _ROUNDS):
                break
            characters = min(characters * (tokens - slack) // found, 4 * characters)
        return best
