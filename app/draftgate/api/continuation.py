"""Go on with a partial answer on another backend, but only where that cannot corrupt it."""

from dataclasses import dataclass

import orjson

from draftgate.api.call import Call
from draftgate.api.situate import apply_template, count_tokens
from draftgate.pool.server import Server
from draftgate.pool.upstream import UpstreamError


@dataclass(frozen=True, slots=True)
class Continuation:
    body: bytes
    tokens: int  # of the partial answer
    remaining: int | None  # that the answer may still use
    checked_on: Server


async def plan_continuation(call: Call, partial: str | None, server: Server) -> Continuation | None:
    """None where `server` would not resume exactly where the answer stands.

    Raises UpstreamError where it did not say.
    """
    if not (call.continuable and partial and server.facts.is_llama):
        return None
    continued = call.codec.continued(orjson.loads(call.encoded), partial)
    if continued is None:
        return None
    body = orjson.dumps(continued)
    try:
        if call.codec.name == "chat":
            # Builds and templates differ: they refuse a prefill, close the turn, or trim its text.
            before = await apply_template(server, call.encoded)
            if not before or await apply_template(server, body) != before + partial:
                return None
        tokens = await count_tokens(server, partial)
    except UpstreamError as error:
        if error.status is None:
            raise
        return None
    limit = call.max_tokens or max(0, server.args.integer("--n-predict") or 0) or None
    remaining = None if limit is None else limit - tokens
    if not tokens or (remaining is not None and remaining < 1):
        return None
    return Continuation(body, tokens, remaining, server)
