"""One request's work: read the prompt, then count out numbered words on a nominal clock."""

import asyncio
import itertools
import math
import re
from pathlib import Path

from . import process
from .prompts import ASSISTANT, tokenize
from .slots import shared
from .web import HttpError, now

_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens")
_TOOL_ARGUMENTS = ('{"city"', ':"Par', 'is"}')
_GARBAGE = b'data: {"choices":[{"delta\xff\x00\n\n<html>not an event</html>\n\ndata: 7\n\n'


class Generation:
    def __init__(self, server, body, prompt, partial=None):
        self.server, self.body, self.prompt, self.partial = server, body, prompt, partial
        self.settings = settings = server.settings.for_prompt(prompt)
        self.tokens = [] if settings.instant else tokenize(prompt)
        self.prompt_tokens = len(prompt) // 4 + 1 if settings.instant else len(self.tokens)
        self.draft_length = server.draft_length
        if settings.toggle or settings.era in ("old", "ik"):
            self.draft_length = min(self.draft_length, body.get("speculative.n_max", math.inf))
        self.parts = {"reasoning": [], "text": [], "tool": []}
        self.cached = self.read = self.generated = self.slot_id = 0
        self.prompt_ms = self.predicted_ms = self.drafted = self.accepted = 0.0
        self.finish, self.pieces = None, []
        self._follow_up = prompt.count(ASSISTANT) > 1
        self._fault = self._find_fault()
        self._due = 0.0
        self._check()

    def _check(self):
        slots = self.server.slots
        if (self.body.get("n") or 1) > len(slots.all):
            raise HttpError(
                400, "n_cmpl cannot be greater than the number of slots, please increase -np"
            )
        if self.partial is not None and self.settings.no_continuation:
            raise HttpError(400, "Assistant response prefill is incompatible with enable_thinking.")
        if len(self.tokens) >= slots.context:
            raise HttpError(
                400,
                f"request ({self.prompt_tokens} tokens) exceeds the available context size "
                f"({slots.context} tokens), try increasing it",
                type="exceed_context_size_error",
                n_prompt_tokens=self.prompt_tokens,
                n_ctx=slots.context,
            )

    def _find_fault(self):
        if self.settings.fault_when_drafting and not self.draft_length:
            return None
        for fault in ("crash", "hang", "error", "drop", "garbage"):
            marker = getattr(self.settings, f"{fault}_on")
            if marker and (marker == "*" or marker in self.prompt):
                return fault
        return None

    async def run(self, slot):
        """Yields ("progress", None), ("garbage", bytes) and (a key of `parts`, a token's text)."""
        self._due = now()
        async for event in self._prefill(slot):
            yield event
        limit = self._limit()
        for kind, piece in self._answer():
            if self._fault and self.generated == self.settings.fault_after:
                yield "garbage", await self._strike(slot)
            while self.generated == 1 and self._is_held_up():
                await asyncio.sleep(0.02)
            await self._step()
            self.server.slots.check_room(slot)
            slot.decoded = self.generated
            self.pieces.append(piece)
            if kind == "end":
                self.finish = "tool_calls" if self.parts["tool"] else "stop"
                break
            self.parts[kind].append(piece)
            yield kind, piece
            if self.generated >= limit:
                self.finish = "length"
                break
            # The last token sampled never enters the cache.
            slot.tokens.append(piece)
        self.server.count_answer(self)

    async def _prefill(self, slot):
        self.slot_id = slot.id
        if self.body.get("cache_prompt", True) and not slot.unusable and self.tokens:
            self.cached = min(shared(slot.tokens, self.tokens), self.prompt_tokens - 1)
        has_draft_model = self.server.draft_length and self.server.options.get("-md")
        if (
            has_draft_model
            and self.settings.era == "new"
            and 0 < slot.left_in_drafter < self.cached
        ):
            process.current.get().abort("srv  update_slots: failed to process speculative batch")
        if slot.restored and self.cached and self.settings.spoils_restored:
            self.settings = self.settings.changed({"word": "spoiled"})
        slot.restored = False
        slot.tokens, slot.unusable, slot.left_in_drafter = self.tokens[: self.cached], False, 0
        speed = self.settings.prefill_speed
        if self.draft_length:
            speed = self.settings.draft_prefill_speed or speed
        yield "progress", None
        while (done := self.cached + self.read) < self.prompt_tokens:
            batch = min(self.server.batch_size, self.prompt_tokens - done)
            await self._spend(batch / speed)
            slot.tokens += self.tokens[done : done + batch]
            self.server.slots.check_room(slot)
            self.read += batch
            self.prompt_ms += 1000 * batch / speed
            yield "progress", None
        self.server.count_prompt(self)

    def _is_held_up(self):
        return self.settings.until and not Path(self.settings.until).exists()

    def _limit(self):
        given = (self.body[key] for key in _LIMITS if isinstance(self.body.get(key), int))
        asked = next(given, self.server.options.number("-n", -1))
        room = self.server.slots.context - len(self.tokens)
        return room if asked < 0 else min(asked, room)

    def _answer(self):
        settings = self.settings
        last = re.search(
            rf"(?:^|[\s>]){re.escape(settings.word)}(\d+) ?$", self.prompt[-64:].lower()
        )
        first = int(last[1]) + 1 if last else 0
        thought = not self.partial and re.search(r"[\s>]r(\d+)$", self.prompt[-64:])
        for number in range(
            int(thought[1]) + 1 if thought else 0, 0 if last else settings.reasoning
        ):
            yield "reasoning", f"{' ' if number else ''}r{number}"
        endless = self.body.get("ignore_eos")
        for number in itertools.count(first) if endless else range(first, settings.tokens):
            space = "" if number == first and (thought or self.prompt[-1:].isspace()) else " "
            yield "text", space + self._word(number)
        name, _, arguments = settings.call.partition(":")
        if name and f'"name":"{name}"' in self.prompt and "<|tool|>" not in self.prompt:
            yield from (("tool", piece) for piece in re.findall(".{1,8}", arguments))
        elif settings.tool or self.body.get("tool_choice") in ("required", {"type": "any"}):
            is_broken = settings.breaks_calls and self.draft_length and "messages" in self.body
            for piece in _TOOL_ARGUMENTS[: 2 if is_broken else None]:
                yield "tool", piece
        yield "end", ""

    def _word(self, number):
        settings, word = self.settings, f"{self.settings.word}{number}"
        if self.draft_length and 0 < settings.slashes_from <= number:
            return "////"
        is_tie = self.draft_length and settings.near_ties and not number % settings.near_ties
        return word.upper() if is_tie else word

    async def _step(self):
        self.generated += 1
        if self.generated == 1:  # it falls out of the prefill
            self.predicted_ms = 0.001
            return
        seconds = 1 / self._speed()
        self.predicted_ms += 1000 * seconds
        tokens = self._tokens_a_step()
        self.drafted += self.draft_length / tokens
        self.accepted += (tokens - 1) / tokens
        await self._spend(seconds)

    def _tokens_a_step(self):
        if self.settings.draft_cost:
            return sum(self.settings.acceptance**n for n in range(self.draft_length + 1))
        return 1 + self.settings.acceptance * self.draft_length

    def _speed(self):
        settings = self.settings
        if not self.draft_length:
            return settings.speed
        if 0 < settings.cliff < self.prompt_tokens + self.generated:
            return settings.cliff_speed
        if settings.busy_speed and self.server.slots.working > 1:
            return settings.busy_speed
        if settings.follow_up_speed and self._follow_up:
            return settings.follow_up_speed
        if settings.draft_cost:
            step = 1 + settings.draft_cost * self.draft_length
            return settings.speed * self._tokens_a_step() / step
        return settings.draft_speed or settings.speed

    async def _spend(self, seconds):
        """Waits are added up, as the system cannot sleep for microseconds."""
        if not self.settings.instant:
            self._due += seconds * self.settings.time_scale
            ahead = self._due - now()
            if ahead > 0.002 or self.generated % 64 == 0:
                await asyncio.sleep(max(ahead, 0))

    async def _strike(self, slot):
        if self._fault == "crash":
            process.current.get().abort("ggml.c:1: GGML_ASSERT(fake crash) failed")
        if self._fault == "error":
            raise HttpError(500, "Compute error.")
        if self._fault == "drop":
            raise ConnectionAbortedError
        while self._fault == "hang" and process.current.get().is_alive:
            try:
                await asyncio.sleep(3600)
            except asyncio.CancelledError:
                continue  # a frozen slot does not notice that its client left
        return _GARBAGE

    def text(self, kind="text"):
        return "".join(self.parts[kind])

    def timings(self):
        timings = {"cache_n": self.cached}
        if self.settings.era == "ik":
            timings = {"n_ctx": self.server.slots.context}
            timings["n_past"] = self.prompt_tokens + self.generated - 1
        for name, count, ms in (
            ("prompt", self.read, self.prompt_ms),
            ("predicted", self.generated, self.predicted_ms),
        ):
            timings |= {
                f"{name}_n": count,
                f"{name}_ms": ms,
                f"{name}_per_token_ms": ms / count if count else None,
                f"{name}_per_second": 1000 * count / ms if ms else 0.0,
            }
        if self.drafted:
            timings["draft_n"] = math.ceil(self.drafted)
            timings["draft_n_accepted"] = round(self.accepted)
        return timings
