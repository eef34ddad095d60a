"""One step against one server."""

import asyncio
from dataclasses import dataclass
from itertools import cycle

from draftgate.bench.tune.client import Client, Patience, Reply
from draftgate.bench.tune.grid import Step
from draftgate.bench.tune.prompts import Writer
from draftgate.bench.tune.samples import Sample
from draftgate.policy.types import Turn
from draftgate.state.tune import Flaw

LOOP_WORDS = 6  # in a row, which ordinary text seldom repeats
TRIES = 2  # prompts for a first turn whose answer is short or looping


@dataclass(frozen=True, slots=True)
class Runner:
    client: Client
    writer: Writer

    async def run(self, step: Step, patience: Patience) -> list[Sample]:
        if step.streams > 1:
            return await self._together(step, patience)
        for variant in range(TRIES):
            opening, follow_up = await self.writer.conversation(step, variant)
            first = await self._ask(step, [opening], patience)
            if self._flaw(first) in (None, "cut"):
                break
        if not first.text:
            return [self._sample("first", first)]
        second = await self._ask(step, [opening, first.text, follow_up], patience)
        return [self._sample("first", first), self._sample("follow-up", second)]

    async def _together(self, step: Step, patience: Patience) -> list[Sample]:
        """The prompts are read beforehand, or one stream's prefill would stall the others."""
        talks = [await self.writer.conversation(step, stream) for stream in range(step.streams)]
        for tokens in (1, self.writer.answer_tokens):
            asked = [self._ask(step, [talk.opening], patience, tokens) for talk in talks]
            outcomes = await asyncio.gather(*asked, return_exceptions=True)
            replies = [reply for reply in outcomes if isinstance(reply, Reply)]
            for error in (outcome for outcome in outcomes if isinstance(outcome, BaseException)):
                raise error
        for reply in replies:
            # A stream that ends early, or waits its turn, leaves the others less company.
            reply.observation.concurrency = sum(map(reply.share_beside, replies))
        return [self._sample("first", reply) for reply in replies]

    async def _ask(
        self, step: Step, texts: list[str], patience: Patience, tokens: int | None = None
    ) -> Reply:
        roles = cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": text} for text in texts]
        length = self.writer.answer_tokens
        expected = step.depth - 2 * length
        return await self.client.chat(
            messages, tokens or length, step.temperature, patience, expected
        )

    def _sample(self, turn: Turn, reply: Reply) -> Sample:
        return Sample(turn, reply.observation, self._flaw(reply), reply.answered)

    def _flaw(self, reply: Reply) -> Flaw | None:
        if reply.cut:
            return "cut"
        if reply.observation.generated < self.writer.answer_tokens / 4:
            return "short"
        return "looping" if is_looping(reply.text) else None


def is_looping(text: str) -> bool:
    """Whether most runs of words have come before, which any n-gram drafter would foresee."""
    words = text.split()
    phrases = [tuple(words[at : at + LOOP_WORDS]) for at in range(len(words) - LOOP_WORDS + 1)]
    return 2 * len(set(phrases)) < len(phrases)
