"""A routed request from its first byte to its last: situation, lease, attempts, record."""

import asyncio
from contextlib import suppress
from typing import Any

from draftgate import clock, loose
from draftgate.api.attempt import REVIEW_EVERY, Attempt, Broken, Ending, Finished, Moved, Whole
from draftgate.api.body import parse_body
from draftgate.api.call import Call, read_call
from draftgate.api.client import Client, ClientGone
from draftgate.api.continuation import Continuation, plan_continuation
from draftgate.api.errors import JSON, Headers, openai_error, overloaded
from draftgate.api.gateway import Gateway
from draftgate.api.ledger import Ledger
from draftgate.api.situate import find_model, make_ticket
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


async def route(gateway: Gateway, client: Client, codec: Codec) -> None:
    ledger, outcome, config = Ledger(gateway, client, codec.name), "error", gateway.pool.config
    try:
        body = parse_body(await client.read_body(config.max_body_size, config.upload_timeout))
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
    def __init__(
        self, gateway: Gateway, client: Client, call: Call, ticket: Ticket, ledger: Ledger
    ) -> None:
        self._pool = gateway.pool
        self._client = client
        self._call = call
        self._ticket = ticket
        self._ledger = ledger
        self._told = call.answer()
        # What the backend gets, and what takes its reply: these two, or their forms in chat.
        self._sent, self._answer = call, self._told
        self._attempt: Attempt | None = None
        self._continuation: Continuation | None = None
        self._moves = 0
        self._beat: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(REVIEW_EVERY, self._tick)

    async def run(self) -> str:
        """Returns the outcome."""
        match = self._ticket.match
        assert match
        try:
            async with self._client.attended():
                outcome = None
                while outcome is None:
                    outcome = await self._try()
                return outcome
        except RequestError as error:
            self._name_the_route()
            if self._client.status is None:
                raise
            await self._break_off(openai_error(error) | {"code": error.status})
            return _outcome(error.status)
        finally:
            self._timer.cancel()
            if self._beat:
                self._beat.cancel()
            if written := self._ledger.written:
                prompt = written[0].prompt_tokens + written[0].cached_tokens
                answer = sum(seen.generated for seen in written)
                self._ticket.model.conversations.record(match, prompt or None, answer)

    async def _try(self) -> str | None:
        """One attempt, from the queue to its lease's release. The last gives the outcome."""
        pool, ticket = self._pool, self._ticket
        lease = await pool.scheduler.acquire(ticket)
        try:
            attempt = self._begin(lease)
            ending: Ending | None = None
            try:
                await self._ready_the_answer(lease)
                ending = await attempt.run(
                    self._sent, self._answer, self._continuation, self._carried()
                )
                if isinstance(ending, Finished | Whole) and not self._blames_the_drafter(
                    lease, ending
                ):
                    with lease.writing_to_client():  # first, as the client waits for no record
                        return await self._conclude(ending)
            except NoSocket as error:
                raise overloaded(error) from None
            except UpstreamError as error:
                ending = Broken(str(error))
            finally:
                self._attempt = None
                finished = self._answer.complete or (
                    isinstance(ending, Whole) and ending.status == 200
                )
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

    async def _ready_the_answer(self, lease: Lease) -> None:
        """Go on from what is written, or start again where the client has seen none of it."""
        call, known = self._call, self._continuation
        if self._answer.begun and not (known and known.checked_on is lease.server):
            partial = self._answer.partial()
            self._continuation = await plan_continuation(self._sent, partial, lease.server)
            if self._continuation is None and call.stream:
                raise _cannot_go_on(f"{lease.backend.label} cannot go on from where it broke off")
        if self._continuation is None:
            if not call.stream:
                self._told = call.answer()
            call, dialect = await call.mended_for(lease.server), lease.server.dialect
            self._sent = call.form_for(dialect, toggled=bool(lease.route.fields))
            self._answer = self._told if self._sent is call else call.retold(self._told, dialect)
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

    def _blames_the_drafter(self, lease: Lease, reply: Finished | Whole) -> bool:
        """llama-server gives 500 for a bad request too, so this is worth no load."""
        ticket, model = self._ticket, self._ticket.model
        if (
            isinstance(reply, Finished)
            or reply.status != 500
            or ticket.avoid
            or ticket.situation.pin
        ):
            return False
        others = (b for b in model.backends.values() if b is not lease.backend and b.plan.baseline)
        return not lease.backend.plan.baseline and any(b.state is State.READY for b in others)

    async def _conclude(self, ending: Finished | Whole) -> str:
        answer, client = self._answer, self._client
        self._name_the_route()
        if isinstance(ending, Whole):
            if client.status is None:
                await client.respond(ending.status, ending.headers, ending.body)
            else:
                await self._break_off(_error_in(ending))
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
            self._name_the_route()
        await self._client.write(200, STREAM, output, last=False)

    async def _break_off(self, error: dict[str, Any]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pool.config.stall_timeout):
                await self._client.write(200, STREAM, self._answer.failure(error), last=True)

    def _name_the_route(self) -> None:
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
    """The backend's error, for a stream whose status a heartbeat has already spent."""
    with suppress(sse.BrokenStream):
        error = loose.mapping(sse.parse(reply.body).get("error"))
        sse.dump([[error]])  # raises where it is too deep to be written back
        if loose.text(error.get("message")):
            return {"code": reply.status, **error}
    message = f"The backend answered {reply.status}."
    return {"code": reply.status, "type": "server_error", "message": message}
