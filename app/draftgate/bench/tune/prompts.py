"""Conversations of a set length, none of which repeats another.

A drafter that remembers earlier requests would shine on a repeated prompt, so each run has its own
passage and its own task. Every profile gets the same ones.
"""

import random
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftgate.bench.tune.grid import Step
from draftgate.policy.types import Content
from draftgate.prompts import tasks
from draftgate.prompts.filler import Filler, passage

MARGIN = 48  # tokens, for the template's marks around two more messages
_ROUNDS = 6  # of cutting and counting, after which any passage that fits will do


class Conversation(NamedTuple):
    opening: str
    follow_up: str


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
        chance = random.Random(seed)
        if content is Content.PROSE:
            return tasks.story(chance)
        if content is Content.CODE:
            return tasks.program(chance)
        block = await self._cut(self.filler.code, self.answer_tokens * 5 // 4, seed)
        return tasks.edit(chance, block)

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
