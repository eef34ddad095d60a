"""Describe the pool to a model's policy, and turn its decision into a route."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from draftgate.errors import RequestError
from draftgate.policy.types import (
    Decision,
    HeldCache,
    NoProfile,
    Option,
    Progress,
    Reason,
    Snapshot,
)
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.backends.placement import Placement
from draftgate.pool.cache.handoff import IDLE_TOO_LONG, SAVED_AT_A_SWAP, Handoffs
from draftgate.pool.models.model import Host
from draftgate.pool.queue.lease import Lease, Route, Ticket, Transfer


class Resort(IntEnum):
    """The policy is offered a later resort only when the earlier ones leave it no profile."""

    FIRST = 0
    UNWELCOME = 1  # it would unload another model, or draft for a request that may be harmful
    TROUBLED = 2  # it has just died or fallen silent


@dataclass(slots=True)
class _Offer:
    host: Host
    option: Option
    transfer: Transfer | None
    resort: Resort


class Chooser:
    def __init__(self, placement: Placement, handoffs: Handoffs) -> None:
        self.placement = placement
        self._handoffs = handoffs

    def choose(
        self, ticket: Ticket, ahead: Mapping[Backend, int] | None, running: int, now: float
    ) -> Route:
        """`ahead` counts earlier waiters by backend; None for a ticket at the queue's end."""
        offers = self._offers(ticket, ahead, now)
        decision, absent = ticket.committed, ticket.route.not_loaded if ticket.route else ()
        if decision is None or decision.profile not in offers:
            absent = tuple(name for name, each in offers.items() if not each.option.resident)
            decision = self._decide(ticket, offers, running, now)
            chosen = offers[decision.profile].host.backend
            loads = chosen.state is State.STOPPED and chosen is not self.placement.incoming
            ticket.committed = decision if loads else None
        offer = offers[decision.profile]
        transfer = None if decision.reread else offer.transfer
        host, cached = offer.host, offer.option.cached
        return Route(host.backend, host.fields, decision, cached, transfer, absent)

    def review(
        self, lease: Lease, progress: Progress, held: int, running: int, now: float
    ) -> Decision | None:
        """Whether a running attempt, whose backend holds `held` tokens of it, should move."""
        ticket, source = lease.ticket, lease.backend
        worried = lease.router.is_worried(ticket.situation, lease.route.decision, progress)
        if not worried or source.degraded or lease.router is not ticket.model.router:
            return None
        options = []
        for offer in self._offers(ticket, None, now, prefer=source).values():
            option, backend = offer.option, offer.host.backend
            if backend is source:
                option.cached, option.movable, option.waiting = held, 0, 0
                option.resident, option.evicts, option.running = True, (), option.running - 1
            elif offer.resort is not Resort.FIRST:
                continue
            elif option.handoff and self._handoffs.connects_midway(ticket.model, source, backend):
                option.movable = held * self._handoffs.can_carry(backend, held, option.cached)
            options.append(option)
        if len(options) < 2 or all(option.profile != lease.profile for option in options):
            return None
        snapshot = self._snapshot(ticket, options, running - 1, now)
        return lease.router.review(ticket.situation, lease.route.decision, progress, snapshot)

    def _decide(
        self, ticket: Ticket, offers: dict[str, _Offer], running: int, now: float
    ) -> Decision:
        refusal = "no profile is left"
        for resort in sorted({offer.resort for offer in offers.values()}):
            options = [offer.option for offer in offers.values() if offer.resort <= resort]
            try:
                if ticket.match is None:
                    return _unmeasured(ticket, options)
                snapshot = self._snapshot(ticket, options, running, now)
                decision = ticket.model.router.decide(ticket.situation, snapshot)
            except NoProfile as error:
                refusal = str(error)
                continue
            if ticket.cause == "failover" and decision.reason is not Reason.PINNED:
                return replace(decision, reason=Reason.FAILOVER)
            return decision
        raise _refusal(ticket, refusal)

    def _offers(
        self,
        ticket: Ticket,
        ahead: Mapping[Backend, int] | None,
        now: float,
        prefer: Backend | None = None,
    ) -> dict[str, _Offer]:
        model, match = ticket.model, ticket.prefix
        routed = [b for b in model.backends.values() if not model.is_pinned_only(b.name)]
        any_open = any(backend.is_open_to(ticket.number) for backend in routed)
        for backend in model.backends.values():
            backend.note_time(now)
        any_awake = any(b.is_open_to(ticket.number) and not b.is_asleep(now) for b in routed)
        offers: dict[str, _Offer] = {}
        for profile, hosts in model.hosts.items():
            if model.is_pinned_only(profile) and profile != ticket.situation.pin:
                continue
            host = hosts[0] if len(hosts) == 1 else self._best_host(ticket, hosts, prefer, now)
            backend = host.backend
            if backend.state is State.FAILED:
                continue
            cached = (
                backend.caches.holds(match) if match and backend.is_open_to(ticket.number) else 0
            )
            transfer = self._handoffs.offer(ticket, backend, cached, now)
            believed = model.trust.believed and self._handoffs.is_possible(backend)
            option = Option(
                profile,
                backend.label,
                slots=backend.slots,
                running=backend.running,
                waiting=len(backend.waiting) if ahead is None else ahead.get(backend, 0),
                cached=cached,
                movable=transfer.tokens if transfer and believed else 0,
                handoff=believed,
            )
            resort = Resort.FIRST
            if not backend.is_open_to(ticket.number):
                resort = self._price_the_load(backend, option, any_open)
            elif any_awake and backend.is_asleep(now):
                option.resident = False  # waking is a load
            if ticket.suspect and not model.plans[profile].baseline:
                resort = max(resort, Resort.UNWELCOME)
            if backend in ticket.avoid or backend.is_troubled(now):
                resort = Resort.TROUBLED
            offers[profile] = _Offer(host, option, transfer, resort)
        return offers

    def _price_the_load(self, backend: Backend, option: Option, any_open: bool) -> Resort:
        if backend.state is State.STARTING or backend is self.placement.incoming:
            # With nothing else open, its load is a wait that every choice shares.
            option.resident = not any_open
            return Resort.FIRST
        victims = [v for v in self.placement.victims(backend) if v.cutoff is None]
        option.resident, option.evicts = False, tuple(victim.label for victim in victims)
        models = self.placement.models
        displaces = any(models[v] is not models[backend] and not v.retired for v in victims)
        return Resort.UNWELCOME if displaces else Resort.FIRST

    def _best_host(
        self, ticket: Ticket, hosts: list[Host], prefer: Backend | None, now: float
    ) -> Host:
        def merit(host: Host) -> tuple[bool, bool, bool, bool, int, int]:
            backend = host.backend
            return (
                backend is prefer,
                backend not in ticket.avoid and not backend.is_troubled(now),
                backend.is_open_to(ticket.number),
                backend.state is State.STARTING or backend is self.placement.incoming,
                backend.caches.holds(ticket.match) if ticket.match else 0,
                -backend.running - len(backend.waiting),
            )

        return max(hosts, key=merit)

    def _snapshot(
        self, ticket: Ticket, options: list[Option], running: int, now: float
    ) -> Snapshot:
        waiting = ticket.model.waiting - (ticket.granted is not None)
        at_risk = {label for option in options for label in option.evicts}
        held = [
            cache
            for backend in (ticket.model.backends.values() if at_risk else ())
            if backend.label in at_risk
            for cache in self._held(backend, ticket, now)
        ]
        return Snapshot(now, options, running, waiting, held, ticket.model.winner)

    def _held(self, backend: Backend, ticket: Ticket, now: float) -> list[HeldCache]:
        saves = ticket.model.trust.believed and self._handoffs.is_possible(backend)
        return [
            HeldCache(
                entry.conversation,
                backend.label,
                entry.tokens,
                entry.turn,
                now - entry.used,
                saves and rank < SAVED_AT_A_SWAP and backend.caches.reachable(entry) > 0,
            )
            for rank, entry in enumerate(reversed(backend.caches.entries.values()))
            if entry.conversation != ticket.situation.conversation
            and now - entry.used < IDLE_TOO_LONG
        ]


def _unmeasured(ticket: Ticket, options: list[Option]) -> Decision:
    """For a request that is only passed on: no load if possible, and no drafter to collapse."""
    situation, plans = ticket.situation, ticket.model.plans
    if situation.pin:
        options = [option for option in options if option.profile == situation.pin]
    elif situation.needs_baseline:
        options = [option for option in options if plans[option.profile].baseline]
    if not options:
        raise NoProfile("the profile that this request needs is not enabled")
    resident = [option for option in options if option.resident]
    if resident:
        best = max(resident, key=lambda option: plans[option.profile].baseline)
    else:  # what it loads will go on to serve the routed requests
        best = max(options, key=lambda option: ticket.model.priority(option.profile))
    return Decision(best.profile, Reason.PINNED if situation.pin else Reason.REQUIRED)


def _refusal(ticket: Ticket, reason: str) -> RequestError:
    model, pin = ticket.model, ticket.situation.pin
    if not model.hosts or (pin and pin not in model.hosts):
        message = f"{model.name}{f'@{pin}' if pin else ''} was removed from the config."
        return RequestError(404, "model_not_found", message)
    faults = [
        f"{hosts[0].backend.label} has failed: {hosts[0].backend.error}"
        for profile, hosts in model.hosts.items()
        if hosts[0].backend.state is State.FAILED and pin in (None, profile)
    ]
    if faults:
        return RequestError(503, "backend_unavailable", "; ".join(faults), retry_after=5)
    return RequestError(400, "no_profile", f"{model.name} cannot run this request: {reason}")
