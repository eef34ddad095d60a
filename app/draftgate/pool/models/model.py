"""A model as it is served: its profiles, the backends that run them, and what is known of both."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from draftgate.config.schema import ModelConfig
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.plain_command import plain_command
from draftgate.engine.client.server import Facts
from draftgate.policy.prompts.conversations import REMEMBERED, Conversations
from draftgate.policy.router import Router
from draftgate.pool.backends.allocation import Allocation
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.cache.rereads import Rereads
from draftgate.pool.cache.trust import Trust
from draftgate.pool.models.plan import Preview, ProfilePlan
from draftgate.pool.models.searcher import Searcher
from draftgate.search.audit import Audit

Switch = Literal["toggle", "handoff", "reread", "swap"]


@dataclass(frozen=True, slots=True)
class Host:
    """A backend that runs a profile, given these request fields."""

    backend: Backend
    fields: Mapping[str, float]


class ServedModel:
    def __init__(self, name: str, config: ModelConfig, router: Router, now: float) -> None:
        self.name = name
        self.config = config
        self.router = router
        self.plans: dict[str, ProfilePlan] = {}
        self.backends: dict[str, Backend] = {}  # one for each profile, named after it
        self.hosts: dict[str, list[Host]] = {}
        self.searcher: Searcher | None = None
        self.conversations = Conversations()
        self.rereads = Rereads()
        self.audit = Audit()
        self.earlier_gain: dict[str, Any] | None = None  # as an earlier release estimated it
        self.trust = Trust()
        self.defaults: LlamaArgs | None = None  # what the first load resolved
        self.allocation: Allocation | None = None
        self.context: int | None = None
        self.build: str | None = None  # of the server that loaded last
        self.facts = Facts()  # of the server that loaded last
        self.preview = Preview()
        self.last_used = now
        self.last_asked = 0.0  # by a request; a load counts as a use too
        self.wanted = config.preload  # until its ttl runs out, or it is unloaded
        self.is_cold = False  # it is loading from nothing, as the bare command would have to
        self.is_in_idle_work = False  # which has taken a backend or its caches, for now
        self._lost_to_idle_work: set[int] = set()  # conversations, until their next turn
        self._sleeps_after: float | None = None
        self.waiting = 0
        self.unsaved = False
        self._last_ran: OrderedDict[int, tuple[str, str]] = OrderedDict()

    @property
    def can_serve(self) -> bool:
        """Now, or after a load that a request would set off."""
        return any(
            b.state is State.READY or (not b.life.is_in_doubt and self._has_run(b))
            for b in self.backends.values()
            if not self.is_pinned_only(b.name)
        )

    def _has_run(self, backend: Backend) -> bool:
        return not backend.attached and (self.defaults is not None or not backend.life.deaths)

    @property
    def ttl(self) -> float | None:
        return min(filter(None, (self.config.ttl, self._sleeps_after)), default=None)

    @property
    def command(self) -> str:
        """The profile that the user would run without a gateway."""
        return next(iter(self.plans))

    @property
    def winner(self) -> str | None:
        """The profile that replays have chosen, once there have been any."""
        searcher = self.searcher
        if not (searcher and searcher.planner.has_measured):
            return None
        name = searcher.name_of(searcher.planner.winner)
        return name if name in self.plans else None

    @property
    def best_profile(self) -> str:
        return self.winner or self.command

    @property
    def can_audit(self) -> bool:
        """An attached server is sent no replays."""
        return bool(self.searcher and self.searcher.catalogue.parent.name == self.command)

    def is_pinned_only(self, profile: str) -> bool:
        """A derived profile is routed to only while it is the winner."""
        plan = self.plans.get(profile)
        return bool(plan and plan.parent) and profile != self.winner

    def plain_command(self, profile: str) -> str | None:
        """None for an attached server."""
        plan = self.plans[profile]
        if plan.launch is None:
            return None
        # Left to --fit, a drafter would take its memory from the context.
        args, first = plan.launch.args, self.allocation
        if plan.parent and first and first.gpu_layers:
            args += first.defaults.only("-c")
        return plain_command(replace(plan.launch, args=args))

    def note_use(self, now: float) -> None:
        self.is_in_idle_work &= self.wanted
        self.last_used, self.wanted, self._sleeps_after = now, True, None
        self.last_asked = now
        self._see_if_cold()

    def note_unload(self) -> None:
        self.wanted, self._sleeps_after = False, None

    @property
    def is_put_to_sleep(self) -> bool:
        """Stopped when its own server would have slept."""
        return not self.wanted and self._sleeps_after is not None and not self.config.ttl

    def note_start(self) -> None:
        """Something is ready to serve."""
        self.is_cold = self.is_in_idle_work = False

    def note_idle_work(self) -> None:
        self.is_cold, self.is_in_idle_work = False, True
        self._lost_to_idle_work = set(self._last_ran)

    def meets_idle_work(self, conversation: int) -> bool:
        """Whether idle work is to blame for what this turn waits. Ask once for each request."""
        was_lost = conversation in self._lost_to_idle_work
        self._lost_to_idle_work.discard(conversation)
        return was_lost or self.is_in_idle_work

    def has_served(self, conversation: int) -> bool:
        """Since it was last cold, so that the bare command would still know of it."""
        return conversation in self._last_ran

    def _see_if_cold(self) -> None:
        """It is not while the gateway changes one process for another."""
        is_changing = self.is_in_idle_work or self.waiting
        if not (is_changing or any(b.holds_memory or b.attached for b in self.backends.values())):
            self.is_cold = True
            self._last_ran.clear()

    def sleep_no_later(self) -> None:
        """Idle work restarts a server's own clock, so it is stopped when it would have slept."""
        servers = (backend.server for backend in self.backends.values() if backend.server)
        self._sleeps_after = min(filter(None, (s.sleeps_after for s in servers)), default=None)

    def defaults_for(self, backend: Backend) -> LlamaArgs:
        """The search's winner may load first, and then gets what the command had the last time."""
        stands_in = backend.name == self.winner != next(iter(self.plans), None)
        if self.defaults is None and self.allocation and (stands_in or backend.plan.parent):
            return self.allocation.defaults
        return self.defaults or LlamaArgs()

    def describe(self, facts: Facts) -> None:
        self.build = facts.build
        self.context, self.facts = facts.context or self.context, facts

    def set_profiles(self, plans: dict[str, ProfilePlan], backends: dict[str, Backend]) -> None:
        """Take these profiles, each with its backend. Any other backend is retired."""
        for name, backend in self.backends.items():
            if backends.get(name) is not backend:
                backend.host(())
        self.plans, self.backends = plans, backends
        self._see_if_cold()
        self.assign_hosts()

    def assign_hosts(self) -> None:
        """A backend with the toggle takes over the profiles that it can stand in for."""
        togglers: list[Backend] = []
        hosts: dict[str, list[Host]] = {}

        def rank(backend: Backend) -> tuple[bool, bool]:
            """What is not routed to comes last, so that it hosts nothing that is."""
            return self.is_pinned_only(backend.name), backend.plan.baseline

        for own in sorted(self.backends.values(), key=rank):
            others = [host for toggler in togglers if (host := _hosting(toggler, own))]
            hosts[own.name] = others or [Host(own, {})]
            if own.drafting.toggles and not (others or own.life.is_in_doubt):
                togglers.append(own)
        self.hosts = {name: hosts[name] for name in self.backends}
        for backend in self.backends.values():
            hosted = (p for p, each in self.hosts.items() for h in each if h.backend is backend)
            backend.host(tuple(hosted))

    def priority(self, profile: str) -> float:
        """For a place in memory: the winner, then `off` as the way out, then the user's order."""
        if self.is_pinned_only(profile) or profile not in self.plans:
            return 0.0
        if profile == self.best_profile:
            return 2.0
        return 1.0 if self.plans[profile].baseline else 0.5 ** (2 + list(self.plans).index(profile))

    def worth(self, backend: Backend) -> float:
        return sum(map(self.priority, backend.profiles))

    def profile_like(self, backend: Backend) -> str:
        """The profile whose speeds stand for a backend's, which a reload may have retired."""
        return backend.name if backend.name in self.plans else self.command

    def name_switch(
        self, conversation: int, profile: str, backend: Backend, *, restored: bool
    ) -> Switch | None:
        """How a conversation came to this profile, if it was on another before."""
        before = self._last_ran.pop(conversation, None)
        self._last_ran[conversation] = (profile, backend.name)
        if len(self._last_ran) > REMEMBERED:
            self._last_ran.popitem(last=False)
        if before is None or before[0] == profile:
            return None
        return "toggle" if before[1] == backend.name else "handoff" if restored else "reread"


def _hosting(toggler: Backend, guest: Backend) -> Host | None:
    if toggler.plan.launch is None or guest.plan.launch is None:
        return None
    fields = toggler.plan.launch.toggle_for(guest.plan.launch)
    return None if fields is None else Host(toggler, fields)
