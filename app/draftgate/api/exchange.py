"""A request for an answer, from its first byte to its last: parse, queue, attempt, record."""

import asyncio
from contextlib import suppress
from typing import Any

from draftgate import clock, loose
from draftgate.api.attempt import REVIEW_EVERY, Attempt, Broken, Ending, Finished, Moved, Whole
from draftgate.api.call import Call, parse_body, read_call
from draftgate.api.client import Client, ClientGone
from draftgate.api.continuation import Continuation, plan_continuation
from draftgate.api.errors import JSON, Headers, overloaded, stream_error
from draftgate.api.gateway import Gateway, find_model
from draftgate.api.ledger import Ledger
from draftgate.api.ticket import make_ticket
from draftgate.api.wire import sse
from draftgate.api.wire.answer import Carried
from draftgate.api.wire.codec import Codec
from draftgate.engine.client.upstream import NoSocket, UpstreamError
from draftgate.errors import RequestError
from draftgate.policy.types import Observation
from draftgate.pool.backends.life import State
from draftgate.pool.queue.lease import Lease, Ticket
from draftgate.pool.queue.outcome import crowded_out

MOVES_ALLOWED = 2
STREAM: Headers = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def serve(codec: Codec, gateway: Gateway, client: Client) -> None:
    ledger, outcome, config = Ledger(gateway, client, codec.name), "error", gateway.pool.config
    try:
        body = parse_body(await client.read_body(config))
        model, pin = find_model(gateway.pool, client, body.get("model"))
        ledger.record.model = model.name
        call, prompt = read_call(codec, body, client.headers)
        ticket = await make_ticket(model, pin, call, prompt, rescue=config.rescue)
        del body, prompt  # a long wait should not hold three copies of the text
        gateway.pool.suspects.admit(ticket, client.arrived)
        outcome = await Exchange(gateway, client, call, ticket, ledger).run()
    except RequestError as error:
        outcome = _outcome(error.status)
        await client.refuse(error)
    except ClientGone:
        outcome = "cancelled"
    finally:
        ledger.close(outcome)


def _outcome(status: int) -> str:
    return "ok" if status < 400 else "refused" if status < 500 else "error"


class Exchange:
    """Makes attempts at one answer until one ends it, and sends heartbeats meanwhile."""

    def __init__(
        self, gateway: Gateway, client: Client, call: Call, ticket: Ticket, ledger: Ledger
    ) -> None:
        self._pool = gateway.pool
        self._client = client
        self._call = call
        self._ticket = ticket
        self._ledger = ledger
        self._client_answer = call.answer()  # in the client's API
        # What the backend gets, and what reads its reply: the client's, or their forms in chat.
        self._sent, self._answer = call, self._client_answer
        self._attempt: Attempt | None = None  # while one runs
        self._continuation: Continuation | None = None
        self._moves = 0
        self._beat: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(REVIEW_EVERY, self._tick)

    async def run(self) -> str:
        """Returns the outcome."""
        match = self._ticket.match
        assert match
        try:
            async with self._client.watched():
                outcome = None
                while outcome is None:
                    outcome = await self._run_attempt()
                return outcome
        except RequestError as error:
            self._set_route_headers()
            if self._client.status is None:
                raise
            await self._end_with_error(stream_error(error))
            return _outcome(error.status)
        finally:
            self._timer.cancel()
            if self._beat:
                self._beat.cancel()
            if written := self._ledger.written:
                prompt = written[0].prompt_tokens + written[0].cached_tokens
                answer = sum(seen.generated for seen in written)
                self._ticket.model.conversations.record(match, prompt or None, answer)

    async def _run_attempt(self) -> str | None:
        """One attempt, from the queue to its lease's release. The last gives the outcome."""
        pool, ticket = self._pool, self._ticket
        lease = await pool.scheduler.acquire(ticket)
        try:
            attempt = self._begin(lease)
            ending: Ending | None = None
            try:
                await self._prepare(lease)
                carried = self._carried()
                ending = await attempt.run(self._sent, self._answer, self._continuation, carried)
                if isinstance(ending, Finished | Whole) and not self._retries_on_off(lease, ending):
                    with lease.writing_to_client():  # before the ledger, which would delay it
                        return await self._finish(ending)
            except NoSocket as error:
                raise overloaded(error) from None
            except UpstreamError as error:
                ending = Broken(str(error))
            finally:
                self._attempt = None
                answered = isinstance(ending, Whole) and ending.status == 200
                finished = answered or self._answer.complete
                seen = self._ledger.attempt_ended(attempt, self._sent, finished=finished)
            if isinstance(ending, Moved):
                await self._move(lease, ending, seen)
            elif isinstance(ending, Broken):
                await self._fail_over(lease, ending, seen)
            else:
                ticket.fail_over_from(lease.backend)
            return None
        finally:
            pool.scheduler.release(lease)

    def _begin(self, lease: Lease) -> Attempt:
        ticket = self._ticket
        movable = len(ticket.model.plans) > 1 and ticket.situation.pin is None
        self._attempt = Attempt(
            self._client,
            lease,
            self._pool.scheduler,
            self._send,
            may_move=self._pool.config.rescue and movable and self._moves < MOVES_ALLOWED,
        )
        return self._attempt

    async def _prepare(self, lease: Lease) -> None:
        """Go on from what is written, or start again where the client has seen none of it."""
        call, known = self._call, self._continuation
        if self._answer.begun and not (known and known.checked_on is lease.server):
            partial = self._answer.partial()
            self._continuation = await plan_continuation(self._sent, partial, lease.server)
            if self._continuation is None and call.stream:
                raise _cannot_go_on(f"{lease.backend.label} cannot go on from where it broke off")
        if self._continuation:
            return
        if not call.stream:
            self._client_answer = call.answer()
        call, dialect = await call.mended_for(lease.server), lease.server.dialect
        self._sent = call.form_for(dialect, toggled=bool(lease.route.fields))
        answer = self._client_answer
        self._answer = answer if self._sent is call else call.translated(answer, dialect)
        self._answer.limit = call.max_tokens if dialect.has_native_routes else None
        self._answer.hold_seconds = self._pool.config.tool_call_hold
        self._ledger.starts_on(lease)

    def _carried(self) -> Carried | None:
        written, continuation = self._ledger.written, self._continuation
        if continuation is None or not written:
            return None
        return Carried(continuation.tokens, written[0], self._ledger.total())

    async def _move(self, lease: Lease, moved: Moved, seen: Observation) -> None:
        self._moves += 1
        self._continuation = moved.continuation
        self._ticket.follow_cache(seen)
        await self._pool.scheduler.leave(lease, moved.decision)

    async def _fail_over(self, lease: Lease, broken: Broken, seen: Observation) -> None:
        if broken.crowded:
            crowded_out(lease)
        else:
            await self._pool.watchdog.examine(lease)
            self._pool.suspects.blame(lease, broken.cause, clock.now())
        self._continuation = None
        self._ticket.follow_cache(seen)
        answer, call = self._answer, self._sent
        answer.drop_held_calls()
        if answer.begun and call.stream and not (call.continuable and answer.is_continuable):
            cause = lease.death.cause if lease.death else broken.cause
            raise _cannot_go_on(f"{lease.backend.label} failed: {cause}")

    def _retries_on_off(self, lease: Lease, reply: Finished | Whole) -> bool:
        """A 500 may be the drafter's fault. It may be the request's too, so it is worth no load."""
        ticket = self._ticket
        if not (isinstance(reply, Whole) and reply.status == 500):
            return False
        if ticket.avoid or ticket.situation.pin or lease.backend.plan.baseline:
            return False
        backends = ticket.model.backends.values()
        return any(other.plan.baseline and other.state is State.READY for other in backends)

    async def _finish(self, ending: Finished | Whole) -> str:
        answer, client = self._answer, self._client
        self._set_route_headers()
        if isinstance(ending, Whole):
            if client.status is None:
                await client.respond(ending.status, ending.headers, ending.body)
            else:
                await self._end_with_error(_error_in(ending))
            return _outcome(ending.status)
        unseen_error = answer.error and client.status is None and not answer.begun
        if answer.streamed and not unseen_error:
            await client.write(200, STREAM, ending.last, last=True)
            return "error" if answer.error else "ok"
        status, reply = 200, answer.whole()
        if answer.error:
            code = loose.count(answer.error.get("code"))
            status, reply = code if 400 <= code < 600 else 502, {"error": answer.error}
        try:
            await client.respond(status, [JSON], sse.dump(reply))
        except sse.BrokenStream as error:
            raise RequestError(502, "backend_failed", f"The backend failed: {error}.") from None
        return _outcome(status)

    async def _send(self, output: bytes) -> None:
        if self._client.status is None:
            self._set_route_headers()
        await self._client.write(200, STREAM, output, last=False)

    async def _end_with_error(self, error: dict[str, Any]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pool.config.stall_timeout):
                await self._client.write(200, STREAM, self._answer.failure(error), last=True)

    def _set_route_headers(self) -> None:
        """While the request queues, they name the profile that it is waiting for."""
        record, waiting, client = self._ledger.record, self._ticket.route, self._client
        profile, reason = record.profile, record.reason
        if waiting:
            profile, reason = waiting.decision.profile, waiting.decision.reason.value
        if profile and reason and client.status is None:
            client.set_header(b"x-draftgate-profile", profile.encode())
            client.set_header(b"x-draftgate-reason", reason.encode())

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(REVIEW_EVERY, self._tick)
        now, client, config = clock.now(), self._client, self._pool.config
        if client.writing_since is not None:
            if now - client.writing_since > config.stall_timeout:
                client.interrupt(ClientGone())
        elif self._call.stream and now - client.last_write >= config.heartbeat:
            self._beat = asyncio.create_task(self._heartbeat())
        if self._attempt:
            self._attempt.tick(now)

    async def _heartbeat(self) -> None:
        await self._send(self._answer.heartbeat())


def _cannot_go_on(cause: str) -> RequestError:
    return RequestError(502, "backend_failed", f"The answer is incomplete. {cause}. Ask again.")


def _error_in(reply: Whole) -> dict[str, Any]:
    """The backend's error, for a stream to which a heartbeat has already given status 200."""
    error = sse.error_in(reply.body)
    if not loose.text(error.get("message")):
        error = {"type": "server_error", "message": f"The backend answered {reply.status}."}
    return {"code": reply.status, **error}
