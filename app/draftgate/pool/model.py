"""A model as it is served: its profiles, the backends that run them, and what is known of both."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftgate import loose
from draftgate.config.schema import ModelConfig
from draftgate.engine.llama_args import LlamaArgs
from draftgate.engine.server import Facts
from draftgate.pool.backend import CRASH_LOOP, Backend, State
from draftgate.pool.caches import Cached, Recall
from draftgate.pool.lease import Lease, Switch
from draftgate.pool.plan import ProfilePlan
from draftgate.pool.trust import Trust
from draftgate.routing.conversations import REMEMBERED, Conversations
from draftgate.routing.router import Router
from draftgate.routing.types import Observation

NOT_DRAFTING = "it is healthy but does not draft, so it runs as off does. Run `draftgate doctor`"
UNDRAFTED_LIMIT = 1000  # tokens that a draft model may let pass without one draft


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
        self.conversations = Conversations()
        self.trust = Trust()
        self.defaults: LlamaArgs | None = None  # what the first load resolved
        self.context: int | None = None
        self.meta: dict[str, Any] = {}  # as llama-server lists it
        self.prefill_seconds_per_token = 1 / 500
        self.last_used = now
        self.wanted = True  # False once its ttl has run out
        self.waiting = 0
        self.unsaved = False
        self._prefills = 0
        self._last_ran: OrderedDict[int, tuple[str, str]] = OrderedDict()

    @property
    def can_serve(self) -> bool:
        """Now, or after a load that a request would set off."""
        return any(
            b.state is State.READY or (b.state is not State.FAILED and self._has_run(b))
            for b in self.backends.values()
        )

    def _has_run(self, backend: Backend) -> bool:
        return not backend.attached and (self.defaults is not None or not backend.deaths)

    def describe(self, facts: Facts) -> None:
        self.context = facts.context or self.context
        self.meta = loose.mapping(next(iter(facts.models.values()), {}).get("meta")) or self.meta

    def assign_hosts(self) -> None:
        """A backend with the toggle takes over the profiles that it can stand in for."""
        togglers: list[Backend] = []
        hosts: dict[str, list[Host]] = {}
        for name, own in sorted(self.backends.items(), key=lambda item: item[1].plan.baseline):
            hosts[name] = [host for toggler in togglers if (host := _hosting(toggler, own))]
            own.retired = bool(hosts[name])
            if not own.retired:
                hosts[name] = [Host(own, {})]
                sound = own.state is not State.FAILED and own.deaths < CRASH_LOOP
                if own.toggles and (sound or own.state is State.READY):
                    togglers.append(own)
        self.hosts = {name: hosts[name] for name in self.backends}

    def profiles_on(self, backend: Backend) -> list[str]:
        return [
            name for name, hosts in self.hosts.items() if any(h.backend is backend for h in hosts)
        ]

    def worth(self, backend: Backend) -> float:
        return sum(map(self.router.worth, self.profiles_on(backend)))

    def name_switch(self, lease: Lease) -> Switch | None:
        """How this attempt's conversation came to its profile, if it was on another before."""
        key, backend = lease.ticket.situation.conversation, lease.backend.name
        before = self._last_ran.pop(key, None)
        self._last_ran[key] = (lease.profile, backend)
        if len(self._last_ran) > REMEMBERED:
            self._last_ran.popitem(last=False)
        if lease.ticket.swapped:
            return "swap"
        if before is None or before[0] == lease.profile:
            return None
        return "toggle" if before[1] == backend else "handoff" if lease.restored else "reread"

    def learn(self, lease: Lease, seen: Observation, recall: Recall | None, now: float) -> None:
        """Take in what an attempt showed, and note what its backend now holds."""
        ticket, backend = lease.ticket, lease.backend
        assert ticket.match
        read = seen.prompt_tokens + seen.cached_tokens
        before = backend.caches.entries.get(ticket.match.parent or 0)
        inherited = bool(lease.restored or (before and before.handed_off))
        seen.handed_off = inherited and seen.cached_tokens > lease.restored // 2
        if read and seen.generated and ticket.cause == "route":
            ticket.situation.context = read  # it was an estimate
        lease.router.observe(ticket.situation, lease.route.decision, seen, now)
        self.unsaved = True
        if lease.restored and read and seen.generated:
            expected = min(lease.restored, ticket.match.shared, read)
            self.trust.judge(expected, lease.route.cached, seen.cached_tokens, now)
        if lease.restored and lease.switch == "handoff" and read and not seen.handed_off:
            lease.switch = "reread"
        if seen.prompt_tokens >= 32 and seen.prefill_seconds:
            measured = seen.prefill_seconds / seen.prompt_tokens
            self._prefills += 1
            weight = max(0.3, 1 / self._prefills)
            self.prefill_seconds_per_token += weight * (measured - self.prefill_seconds_per_token)
        if backend.server is not lease.server:
            return
        backend.served += seen.finished
        backend.left_reading = not seen.generated
        if read or seen.generated:
            read = read or ticket.match.context
            entry = Cached(
                ticket.match.thread,
                ticket.match.conversation,
                ticket.situation.turn,
                read,
                read + seen.generated,
                now,
                seen.handed_off,
                recall if seen.generated else None,
            )
            backend.caches.record(entry, ticket.match.head, lease.task)

    def note_drafting(self, lease: Lease, seen: Observation) -> None:
        """Call only with the backend's own timings, where no drafts means none."""
        backend = lease.backend
        if seen.drafted:
            backend.undrafted_tokens = 0
            backend.error = None if backend.error == NOT_DRAFTING else backend.error
        elif not lease.route.fields and _always_drafts(backend.plan):
            backend.undrafted_tokens += seen.generated
            if backend.undrafted_tokens > UNDRAFTED_LIMIT:
                backend.error = backend.last_error = NOT_DRAFTING


def _hosting(toggler: Backend, guest: Backend) -> Host | None:
    if toggler.plan.launch is None or guest.plan.launch is None:
        return None
    fields = toggler.plan.launch.toggle_for(guest.plan.launch)
    return None if fields is None else Host(toggler, fields)


def _always_drafts(plan: ProfilePlan) -> bool:
    """An n-gram profile rightly drafts nothing for text that does not repeat."""
    if plan.launch is None:
        return False
    args = plan.launch.args
    return args.has("-md") or any(kind.startswith("draft-") for kind in args.spec_types())
