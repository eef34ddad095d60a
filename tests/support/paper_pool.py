"""A scheduler and its backends, with no process or socket. The time is the pool's `now`."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from draftgate import clock
from draftgate.config.schema import ModelConfig, ProfileConfig
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.server import Facts, Server
from draftgate.engine.dialects import B9222
from draftgate.engine.process.binary import BinaryInfo, Program
from draftgate.memory import Budget, Footprint
from draftgate.policy.prompts.prompt import Message, Prompt
from draftgate.policy.router import Router
from draftgate.policy.types import Situation
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import Event
from draftgate.pool.backends.placement import Placement
from draftgate.pool.cache.handoff import Handoffs
from draftgate.pool.cache.slot_files import SlotFiles
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.plan import ProfilePlan
from draftgate.pool.queue.chooser import Chooser
from draftgate.pool.queue.lease import Ticket
from draftgate.pool.queue.scheduler import Scheduler

PROFILES = {"draft": "-m a -md b", "off": "-m a"}


class PaperPool:
    def __init__(self, room=2, max_queue=10):
        """`room` backends fit at once."""
        self.now = 0.0
        clock.given.set(SimpleNamespace(monotonic=lambda: self.now))  # for this task only
        self.placement = Placement(Budget({"host": room}))
        handoffs = Handoffs(SlotFiles(Path(), 0), enabled=False)
        chooser = Chooser(self.placement, handoffs)
        self.scheduler = Scheduler(chooser, handoffs, max_queue)
        plans = {name: _plan(name, args) for name, args in PROFILES.items()}
        router = Router([plan.profile for plan in plans.values()], explore=False)
        self.model = ServedModel("m", ModelConfig(args="-m a"), router, self.now)
        self.backends = {
            name: Backend(plan, Footprint({"host": 1}), self.scheduler.backend_changed)
            for name, plan in plans.items()
        }
        self.placement.models = dict.fromkeys(self.backends.values(), self.model)
        self.model.set_profiles(plans, self.backends)
        self.scheduler.open()

    def load(self, name, slots=1, shared_tokens=None):
        server = Server(None, Facts(B9222, slots))
        server.shared_tokens = shared_tokens
        self.backends[name].on(Event.LOAD, self.now)
        self.backends[name].connect(server)
        self.backends[name].on(Event.LOADED, self.now)

    async def ask(self, pin=None, context=10, max_tokens=None, **fields):
        """A task that ends with the lease, once it has got as far as it can."""
        match = self.model.conversations.recognise(Prompt(messages=[Message("user", "Hi")]))
        match.context = context
        situation = Situation(match.conversation, context, pin=pin, max_tokens=max_tokens)
        ticket = Ticket(self.model, situation, match, **fields)
        task = asyncio.create_task(self.scheduler.acquire(ticket))
        await self.settle()
        return task

    async def settle(self):
        for _ in range(5):
            await asyncio.sleep(0)


def _plan(name, args):
    launch = Launch(Program(Path("server")), LlamaArgs(args.split()), {}, Path(), BinaryInfo())
    return ProfilePlan("m", name, ProfileConfig(), launch, name)
