"""One step against one server."""

import asyncio
from dataclasses import dataclass, replace

from draftgate.bench.tune.client import Client, Patience, Reply
from draftgate.bench.tune.grid import Step
from draftgate.bench.tune.prompts import Conversation, Writer
from draftgate.bench.tune.samples import Flaw, Sample

LOOP_WORDS = 6
TRIES = 2


@dataclass(frozen=True, slots=True)
class Runner:
    client: Client
    writer: Writer

    async def run(self, step: Step, patience: Patience) -> list[Sample]:
        if step.streams > 1:
            return await self._together(step, patience)
        for variant in range(TRIES):
            conversation = await self.writer.conversation(step, variant)
            first = await self._ask(step, conversation, None, patience)
            if self._flaw(first) in (None, "cut"):
                break
        samples = [Sample("first", first.observation, self._flaw(first), first.answered)]
        if first.text:
            second = await self._ask(step, conversation, first.text, patience)
            samples += [
                Sample("follow-up", second.observation, self._flaw(second), second.answered)
            ]
        return samples

    async def _together(self, step: Step, patience: Patience) -> list[Sample]:
        """The prompts are read beforehand, or one stream's prefill would stall the others."""
        talks = [await self.writer.conversation(step, stream) for stream in range(step.streams)]
        for tokens in (1, self.writer.answer_tokens):
            asked = [self._ask(step, talk, None, patience, tokens) for talk in talks]
            outcomes = await asyncio.gather(*asked, return_exceptions=True)
            replies = [reply for reply in outcomes if isinstance(reply, Reply)]
            for error in (outcome for outcome in outcomes if isinstance(outcome, BaseException)):
                raise error
        samples = []
        for reply in replies:
            # A stream that ends early, or waits its turn, leaves the others less company.
            seen = replace(reply.observation, concurrency=sum(map(reply.share_beside, replies)))
            samples.append(Sample("first", seen, self._flaw(reply), reply.answered))
        return samples

    async def _ask(
        self,
        step: Step,
        conversation: Conversation,
        answer: str | None,
        patience: Patience,
        tokens: int | None = None,
    ) -> Reply:
        messages = conversation.second_turn(answer) if answer else conversation.first_turn()
        length = self.writer.answer_tokens
        expected = step.depth - 2 * length
        return await self.client.chat(
            messages, tokens or length, step.temperature, patience, expected
        )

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
