"""Slots and the --cache-ram prompt cache, chosen and filled as llama-server does."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from . import process
from .web import HttpError, now

_MOST_PROMPTS = 32  # or the fake would spend its time comparing them
_RESTORE_FAILED = "Unable to restore slot, no available space in KV cache or invalid slot save file"


@dataclass
class Slot:
    id: int
    tokens: list = field(default_factory=list)
    busy: bool = False
    task: int | None = None
    used: float = 0.0
    decoded: int = 0
    unusable: bool = False  # restored into a hybrid model
    restored: bool = False
    crowded_out: bool = False
    left_in_drafter: int = 0  # tokens of the previous prompt, which a restore does not clear


def shared(first, second):
    return sum(takewhile(bool, map(eq, first, second)))


class Slots:
    def __init__(self, options):
        asked = options.number(
            "-np", 256 if options.settings.vllm else 1 if options.era == "ik" else -1
        )
        count = asked if asked > 0 else 4
        self.unified = asked <= 0 or options.switch("--kv-unified", options.settings.vllm)
        self.total_context = options.number("-c", 0) or 32768
        self.context = self.total_context if self.unified else self.total_context // count
        self.all = [Slot(number) for number in range(count)]
        self.waiting = 0
        self._cache_bytes = options.number("--cache-ram", 8192) * 2**20
        self._token_bytes = options.settings.token_bytes
        self._keeps_prompts = self._cache_bytes != 0
        self._makes_room_first = options.era == "current"
        self._shares_cells = self.unified and not options.settings.vllm
        self._clears_idle = (
            options.era in ("new", "current")
            and self.unified
            and self._keeps_prompts
            and options.switch("--cache-idle-slots", True)
        )
        self._layout = [options.get("-ctk", "f16"), options.get("-ctv", "f16")]
        self._layout += [options.get("-fa") != "off", 1 if self.unified else count]
        self._companions = [".checkpoints", ".tokens.json"] * (options.era == "ik")
        self._prompts = []
        self._freed = asyncio.Event()
        self._tasks = 0

    @property
    def working(self):
        return sum(slot.busy for slot in self.all)

    @asynccontextmanager
    async def hold(self, number=None, prompt=None):
        """Wait for slot `number`, or for the slot that suits `prompt`."""
        allowed = self.all if number is None else [self.all[number % len(self.all)]]
        self.waiting += 1
        try:
            while not (idle := [slot for slot in allowed if not slot.busy]):
                self._freed.clear()
                await self._freed.wait()
        finally:
            self.waiting -= 1
        slot = self._choose(idle, prompt) if number is None else idle[0]
        slot.busy, slot.crowded_out = True, False
        self._tasks += 1
        if prompt is not None:
            slot.task, slot.decoded = self._tasks, 0
            for other in self.all if self._clears_idle else ():
                if not other.busy:
                    self._keep(other)
                    other.tokens = []
            self._trim(spared=1)
        try:
            yield slot
        finally:
            slot.busy, slot.used = False, now()
            self._freed.set()

    def _choose(self, idle, prompt):
        slot = max(idle, key=lambda slot: shared(slot.tokens, prompt))
        match = shared(slot.tokens, prompt)
        if match <= 0.1 * len(prompt):
            slot = min(reversed(idle), key=lambda slot: slot.used)
        elif match >= 0.5 * len(slot.tokens):
            return slot
        self._keep(slot)
        usable = [kept for kept in self._prompts if shared(kept, prompt) >= 0.25 * len(kept)]
        best = max(usable, key=lambda kept: shared(kept, prompt), default=[])
        if shared(best, prompt) > shared(slot.tokens, prompt):
            self._prompts.remove(best)
            slot.tokens, slot.unusable, slot.left_in_drafter = best, False, 0
        return slot

    def _keep(self, slot):
        if self._keeps_prompts and slot.tokens and not slot.unusable:
            others = [kept for kept in self._prompts if shared(kept, slot.tokens) < len(kept)]
            self._prompts = [*others[-_MOST_PROMPTS:], list(slot.tokens)]
            size = f"{len(slot.tokens) * self._token_bytes / 2**20:9.3f} MiB"
            line = f" - prompt 0x1: {len(slot.tokens):7} tokens, checkpoints:  0, {size}"
            process.current.get().log(f"srv        update:   {line}")
            if self._makes_room_first:
                self._trim(spared=0)

    def _trim(self, spared):
        def size():
            return sum(map(len, self._prompts)) * self._token_bytes

        while len(self._prompts) > spared and 0 < self._cache_bytes < size():
            del self._prompts[0]

    def check_room(self, slot):
        """A shared KV cache that overflows ends every request in it."""
        busy = [other for other in self.all if other.busy] if self._shares_cells else []
        if sum(len(other.tokens) for other in busy) > self.total_context:
            for other in busy:
                other.tokens, other.crowded_out = [], True
        if slot.crowded_out:
            slot.tokens = []
            raise HttpError(500, "Context size has been exceeded.")

    def forget_all(self):
        self._prompts = []
        for slot in self.all:
            slot.tokens = []

    def save(self, slot, path):
        data = json.dumps({"layout": self._layout, "tokens": slot.tokens})
        try:
            size = path.write_text(data)
            for ending in self._companions:
                path.with_name(path.name + ending).write_text(data)
        except OSError:
            size = 0
        return {"n_saved": len(slot.tokens), "n_written": size, "timings": {"save_ms": 1.0}}

    def restore(self, slot, path, settings):
        slot.left_in_drafter = slot.left_in_drafter or len(slot.tokens)
        slot.tokens = []
        try:
            data = path.read_text()
            saved = json.loads(data)
            for ending in self._companions:
                path.with_name(path.name + ending).stat()
        except (OSError, ValueError):
            raise HttpError(400, _RESTORE_FAILED) from None
        fits = saved["layout"] == self._layout and len(saved["tokens"]) <= self.context
        if settings.restore_fails or not fits:
            raise HttpError(400, _RESTORE_FAILED)
        slot.tokens, slot.unusable = saved["tokens"], settings.hybrid
        slot.restored = True
        return {"n_restored": len(slot.tokens), "n_read": len(data), "timings": {"restore_ms": 1.0}}
