"""Enter a request and each of its attempts in the policy, the metrics and the request log."""

import time

from draftgate import clock
from draftgate.api.attempt import Attempt
from draftgate.api.call import Call
from draftgate.api.client import Client
from draftgate.api.gateway import Gateway
from draftgate.api.replay import Replayed
from draftgate.policy.types import Observation
from draftgate.pool.queue.bill import Bill
from draftgate.pool.queue.lease import Lease
from draftgate.pool.queue.outcome import count_drafts, count_reread, settle
from draftgate.telemetry.metrics import UNKNOWN
from draftgate.telemetry.requests import AttemptRecord, RequestRecord


class Ledger:
    def __init__(self, gateway: Gateway, client: Client, api: str) -> None:
        self.record = RequestRecord(client.id, time.time(), api)
        self.written: list[Observation] = []  # the attempts whose output is part of the answer
        self._gateway = gateway
        self._client = client
        self._bill: tuple[Bill, Call] | None = None

    def starts_on(self, lease: Lease) -> None:
        """The answer begins, or begins again, on this lease."""
        record, situation, decision = self.record, lease.ticket.situation, lease.route.decision
        record.profile, record.reason = decision.profile, decision.reason.value
        if not record.predicted:
            record.predicted, record.not_loaded = decision.predicted, lease.route.not_loaded
        record.context, record.content = situation.context, situation.content.value
        record.turn, record.first_token_seconds = situation.turn_kind, None
        self.written.clear()

    def attempt_ended(self, attempt: Attempt, call: Call, *, finished: bool) -> Observation:
        lease, meter, pool = attempt.lease, attempt.meter, self._gateway.pool
        ticket, model, metrics = lease.ticket, lease.ticket.model, self._gateway.metrics
        seen = meter.observation()
        seen.finished = finished
        seen.teaches &= call.teaches and (seen.generated > 0 or attempt.was_moved)
        seen.concurrency = pool.scheduler.concurrency(lease, meter.now)
        baseline_speed = lease.router.baseline_speed(ticket.situation)
        reread = count_reread(lease, seen) if call.uses_cache else None
        if reread:
            metrics.reread(model.name, reread)
        # Several choices at once have no one speed, and a degraded backend's is not its own.
        if call.choices == 1 and not lease.backend.degraded:
            self._bill = self._bill or (Bill(ticket), call)
            self._bill[0].add(lease, seen)
        if ticket.interrupted and meter.first_token and not self.record.attempts:
            # The server may have kept it waiting for the end of a replay's batch.
            ticket.bill_wait(meter.first_token - meter.began - seen.prefill_seconds)
        can_move = pool.handoffs.is_possible(lease.backend) and model.trust.steps_back
        settle(lease, seen, call.recall() if can_move else None, meter.now)
        if call.uses_cache and call.choices == 1:
            pool.warmer.note(lease, seen, call.recall(), meter.now)
        if meter.timings:
            count_drafts(lease, seen)
        speculated = not lease.is_baseline or seen.drafted > 0
        metrics.attempt_ended(
            model.name, lease.profile, ticket.situation, seen, baseline_speed, speculated
        )
        if lease.switch:
            metrics.switched(model.name, lease.switch, ticket.cause)
        drafted = seen.drafted if meter.timings else seen.drafted or None
        self.record.attempts.append(
            AttemptRecord(
                lease.profile, ticket.cause, lease.switch, seen.generated, drafted, reread
            )
        )
        if seen.generated:
            if not self.written:
                first = meter.first_token or max(meter.began, meter.now - seen.decode_seconds)
                self.record.first_token_seconds = first - self._client.arrived
            self.written.append(seen)
        return seen

    def total(self) -> Observation:
        """Of the answer so far."""
        return Observation(
            generated=sum(seen.generated for seen in self.written),
            decode_seconds=sum(seen.decode_seconds for seen in self.written),
            drafted=sum(seen.drafted for seen in self.written),
            accepted=sum(seen.accepted for seen in self.written),
        )

    def close(self, outcome: str) -> None:
        record, written = self.record, self.written
        record.outcome, record.status = outcome, self._client.status
        record.seconds = clock.now() - self._client.arrived
        if written:
            total = self.total()
            record.context = written[0].prompt_tokens + written[0].cached_tokens or record.context
            record.cached_tokens = written[0].cached_tokens
            record.generated_tokens = total.generated
            record.tokens_per_second, record.acceptance = total.tokens_per_second, total.acceptance
        if self._bill:
            bill, call = self._bill
            bill.settle(Replayed(call))
        self._gateway.metrics.request_ended(
            record.model or UNKNOWN,
            record.profile or UNKNOWN,
            record.reason or UNKNOWN,
            outcome,
            record.seconds,
            record.first_token_seconds,
        )
        self._gateway.requests.add(record)
