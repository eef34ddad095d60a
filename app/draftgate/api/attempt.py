"""One run of a request on one backend: relay its reply, and watch whether it should move."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftgate import clock, loose
from draftgate.api.call import Call
from draftgate.api.client import Client
from draftgate.api.continuation import Continuation, plan_continuation
from draftgate.api.errors import JSON, Headers
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Answer, Carried, Crowded, Extras
from draftgate.api.wire.meter import Meter
from draftgate.engine.client.draft_counters import share_of
from draftgate.engine.client.refusals import is_crowded, is_malformed
from draftgate.engine.client.timings import ASK_LIVE_TIMINGS, ASK_PROGRESS
from draftgate.engine.client.upstream import Disconnected, Reply, UpstreamError
from draftgate.policy.types import Decision, Progress
from draftgate.pool.backends.life import State
from draftgate.pool.queue.lease import Lease
from draftgate.pool.queue.scheduler import Scheduler

REVIEW_EVERY = 0.25  # seconds between two looks at whether an answer should move
CHECKS_ALLOWED = 3  # a partial answer that a template would trim may be fine a word later
_GONE = (502, 503, 504)


@dataclass(frozen=True, slots=True)
class Finished:
    """The stream has ended. A streaming client has yet to get these last bytes."""

    last: bytes


@dataclass(frozen=True, slots=True)
class Whole:
    """The backend's reply as it is: an answer that was not streamed, or an error."""

    status: int
    headers: Headers
    body: bytes


@dataclass(frozen=True, slots=True)
class Moved:
    """The profile is too slow, and the answer goes on, or starts again, on another."""

    decision: Decision
    continuation: Continuation | None


@dataclass(frozen=True, slots=True)
class Broken:
    """The backend failed."""

    cause: str
    crowded: bool = False  # other requests filled its KV cache, which is no fault


Ending = Finished | Whole | Moved | Broken


def attached_name(lease: Lease, asked: str | None) -> str | None:
    """What an attached server calls the model. Unlike llama-server, it may refuse other names."""
    stated, known = lease.backend.plan.config.model, lease.server.facts.models
    return stated or (asked if asked in known else next(iter(known), asked))


class Attempt:
    _call: Call  # in the form that this backend gets
    _answer: Answer

    def __init__(
        self,
        client: Client,
        lease: Lease,
        scheduler: Scheduler,
        send: Callable[[bytes], Awaitable[None]],
        *,
        may_move: bool,
    ) -> None:
        self.lease = lease
        self.meter = Meter(now := clock.now(), now)
        self._client = client
        self._scheduler = scheduler
        self._send = send
        self._may_move = may_move
        self._streams = False
        self._continuation: Continuation | None = None
        self._next_review = now + REVIEW_EVERY
        self._checks = 0
        self._scope: asyncio.Timeout | None = None
        self._interruption: Ending | None = None

    async def run(
        self, call: Call, answer: Answer, continuation: Continuation | None, carried: Carried | None
    ) -> Ending:
        self._call, self._answer, self._continuation = call, answer, continuation
        answer.retries_when_crowded = not self.lease.ticket.alone
        server, meter = self.lease.server, self.meter
        if server.dialect.has_native_routes or self.lease.is_baseline:
            return await self._run(carried)
        # Another kind of server may count drafts only in its metrics, so read those around the run.
        first_reading = asyncio.create_task(server.draft_counters.read())
        try:
            ending = await self._run(carried)
            if isinstance(ending, Broken) or meter.drafted:
                return ending
            if before := await first_reading:
                after, generated = await server.draft_counters.read(), meter.observation().generated
                meter.drafted, meter.accepted = share_of(before, after, generated)
            return ending
        finally:
            first_reading.cancel()

    async def _run(self, carried: Carried | None) -> Ending:
        self.meter.began = clock.now()
        body, extras = self._request()
        self._answer.start(self.meter, extras, carried)
        try:
            async with asyncio.timeout(None) as self._scope:
                return await self._relay(body)
        except TimeoutError:
            return self._interruption or Broken("its connection timed out")
        except Crowded:
            return Broken("its KV cache was full", crowded=True)
        except (Disconnected, sse.BrokenStream) as error:
            return self._cut_short(str(error))
        finally:
            self._scope = None
            self.meter.now = clock.now()

    @property
    def was_moved(self) -> bool:
        return isinstance(self._interruption, Moved)

    def tick(self, now: float) -> None:
        """While no frame arrives, only a timer can notice a death or a prefill's collapse."""
        if self._scope is None or self._interruption:
            return
        if self.lease.death and not self.lease.held_by_client:
            self._interruption = Broken(self.lease.death.cause)
        elif self._may_move and self._streams and not self.meter.frames:
            can_restart = not self._answer.begun or self._continuation
            decision = self._review(now) if can_restart and not self.lease.held_by_client else None
            if decision and (not self._continuation or self._has_same_layout(decision)):
                self._interruption = Moved(decision, self._continuation)
        if self._interruption:
            self._scope.reschedule(0)

    def _request(self) -> tuple[bytes, Extras]:
        """The body for this backend, and what it asks for that the client must not see."""
        call, lease, continuation = self._call, self.lease, self._continuation
        is_native, has_timings = lease.server.dialect.has_native_routes, call.codec.has_timings
        changes: dict[str, Any] = dict(lease.route.fields)
        if lease.backend.attached:
            changes["model"] = attached_name(lease, call.model)
        if continuation and continuation.remaining:
            changes |= call.limited_to(continuation.remaining)
        watched = self._may_move or continuation is not None or not has_timings
        self._streams = call.stream or (watched and is_native and call.rebuildable)
        if self._streams:
            changes["stream"] = True
        extras = self._ask_for_reports(changes) if self._streams and has_timings else Extras()
        return call.encode(changes, continuation.body if continuation else None), extras

    def _ask_for_reports(self, changes: dict[str, Any]) -> Extras:
        """Adds the fields that make a stream report its progress, timings and usage."""
        call, dialect = self._call, self.lease.server.dialect
        # Newer builds repeat a prefilled answer in their first report of progress.
        has_progress = dialect.reports_progress and not call.prefilled
        if progress := has_progress and not call.settings.get(ASK_PROGRESS):
            changes[ASK_PROGRESS] = True
        # An attempt that ends early leaves no other count of its drafts, or of its prompt.
        needs_timings = dialect.has_native_routes and not (self.lease.is_baseline and has_progress)
        if live := needs_timings and not call.settings.get(ASK_LIVE_TIMINGS):
            changes[ASK_LIVE_TIMINGS] = True
        if usage := not call.wants_usage and not (call.stream and dialect.has_native_routes):
            options = loose.mapping(call.settings.get("stream_options"))
            changes["stream_options"] = {**options, "include_usage": True}
        return Extras(progress, usage and call.stream, live)

    async def _relay(self, body: bytes) -> Ending:
        target = self._call.codec.path + self._client.query
        headers = self._client.forwarded_headers()
        async with self.lease.server.upstream.open("POST", target, body, headers) as reply:
            if reply.status == 200 and reply.is_stream:
                return await self._relay_stream(reply)
            content = await reply.read()
        if reply.status == 500 and self.lease.server.dialect.has_native_routes:
            return await self._after_500(reply, content, body)
        return self._whole(reply, content)

    async def _after_500(self, reply: Reply, content: bytes, request: bytes) -> Ending:
        error = sse.error_in(content)
        if is_crowded(error) and self._answer.retries_when_crowded:
            raise Crowded
        is_chat = self._call.codec.name == "chat" and not self._continuation
        if error and is_chat and await is_malformed(self.lease.server.upstream, request):
            # Agents send a request again after a 500, for ever.
            refusal = {**error, "code": 400, "type": "invalid_request_error"}
            return Whole(400, [JSON], sse.dump({"error": refusal}))
        return self._whole(reply, content)

    def _whole(self, reply: Reply, body: bytes) -> Ending:
        status = reply.status
        if status in _GONE or not 200 <= status < 600:
            return Broken(f"it answered {status}")
        if status == 200:
            if self._answer.begun or self._client.status is not None:
                return Broken("it did not stream its reply")
            self.meter.totals(parsed := sse.parse(body))
            body = self._answer.rewritten(body, parsed)
        return Whole(status, reply.headers(b"content-type", b"retry-after") or [JSON], body)

    async def _relay_stream(self, reply: Reply) -> Ending:
        answer, meter, lease, splitter = self._answer, self.meter, self.lease, sse.FrameSplitter()
        async for chunk in reply.chunks():
            # `tick` cancels this task only on the loop's next turn. No text may go out till then.
            if self._interruption:
                return self._interruption
            meter.now = now = clock.now()
            before = meter.frames, meter.read
            output = await self._take(splitter.feed(chunk))
            if answer.ended:
                return Finished(output)
            if before != (meter.frames, meter.read):
                lease.note_progress(now, decoding=meter.frames > 0, reply_id=answer.id)
                lease.note_size(meter.prompt, meter.frames)
            if output:
                await self._pass_on(output)
            if self._may_move and now >= self._next_review and meter.frames:
                self._next_review = now + REVIEW_EVERY
                if moved := await self._consider_moving(now):
                    return moved
        last = await self._take(splitter.finish())
        if answer.complete or answer.ended:
            needs_closing = answer.has_its_own_ending and not answer.ended
            return Finished(last + answer.closing() if needs_closing else last)
        await self._pass_on(last)
        return Broken("its stream ended before the answer did")

    async def _take(self, frames: list[bytes]) -> bytes:
        answer, output = self._answer, []
        try:
            for frame in frames:
                output.append(answer.take(frame))
                if answer.ended:
                    break
        except sse.BrokenStream:
            await self._pass_on(b"".join(output))  # the answer already counts these as sent
            raise
        return b"".join(output) if answer.streamed else b""

    async def _pass_on(self, output: bytes) -> None:
        if not (output and self._answer.streamed):
            return
        began = clock.now()
        with self.lease.writing_to_client():
            await self._send(output)
        if (waited := self._client.last_write - began) > 0.005:
            self.meter.client_seconds += waited
            self.lease.excuse_silence(self._client.last_write)

    def _cut_short(self, cause: str) -> Ending:
        is_whole = self._answer.complete and (self._answer.streamed or self.meter.generated)
        return Finished(self._answer.closing()) if is_whole else Broken(cause)

    async def _consider_moving(self, now: float) -> Moved | None:
        situation = self.lease.ticket.situation
        if not self._answer.is_continuable or self._checks >= CHECKS_ALLOWED:
            self.lease.ticket.forbid_rescue()
        if self.meter.client_seconds > REVIEW_EVERY:
            return None
        decision = self._review(now)
        if decision is None or not situation.rescuable:
            return None
        target = self.lease.ticket.model.hosts[decision.profile][0].backend
        server = target.server if target.state is State.READY else None
        if server is None and self._has_same_layout(decision):
            server = self.lease.server
        self._checks += 1
        partial = self._answer.partial()
        with suppress(UpstreamError):
            if server and (continuation := await plan_continuation(self._call, partial, server)):
                return Moved(decision, continuation)
        return None

    def _has_same_layout(self, decision: Decision) -> bool:
        """If so, a continuation that was checked on this backend works on the other too."""
        ours, hosts = self.lease.backend, self.lease.ticket.model.hosts[decision.profile]
        return ours.layout is not None and hosts[0].backend.layout == ours.layout

    def _review(self, now: float) -> Decision | None:
        """The policy's decision, if it is to move the answer to another profile."""
        meter, lease, match = self.meter, self.lease, self.lease.ticket.match
        assert match
        prompt = meter.prompt or match.context
        cached = (
            meter.cached if meter.prompt else min(prompt, max(lease.route.cached, lease.restored))
        )
        read = prompt if meter.frames else meter.read
        first = now if meter.first_token is None else meter.first_token
        progress = Progress(
            prefill_seconds=first - meter.began,
            prefilled=None if read is None else read - cached,
            to_prefill=prompt - cached,
            generated=meter.frames,
            decode_seconds=max(0.0, now - first - meter.client_seconds),
            batch=lease.server.batch,
        )
        decision = self._scheduler.review(lease, progress, (read or cached) + meter.frames)
        return decision if decision and decision.profile != lease.profile else None
