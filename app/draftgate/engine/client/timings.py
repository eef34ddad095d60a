"""What a server reports of its own work: `timings`, prefill progress, and vLLM's drafts."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from draftgate import loose
from draftgate.policy.types import Observation

TIMINGS = "timings"
PROGRESS = "prompt_progress"
# The request fields that ask for them.
ASK_PROGRESS = "return_progress"
ASK_LIVE_TIMINGS = "timings_per_token"
# A quote inside a JSON string is escaped, so no prompt or answer can match this.
_TIMINGS = re.compile(rb'"timings": ?(\{(?:[^{}]|\{[^{}]*\})*\})')


class PrefillReport(NamedTuple):
    total: int
    cached: int
    read: int  # the cached tokens included
    seconds: float


def read_progress(report: Mapping[str, Any]) -> PrefillReport:
    total, cached = loose.count(report.get("total")), loose.count(report.get("cache"))
    read = max(cached, loose.count(report.get("processed")))
    return PrefillReport(total, cached, read, loose.amount(report.get("time_ms")) / 1000)


def timings_in(reply: Mapping[str, Any]) -> dict[str, Any] | None:
    """None where it has none, or none of an answer."""
    timings = loose.mapping(reply.get(TIMINGS))
    return timings if loose.count(timings.get("predicted_n")) else None


def read_timings(timings: Mapping[str, Any], prompt: int = 0) -> Observation:
    """`prompt` is its size in all, where the reply's usage gives that."""
    read, generated = loose.count(timings.get("prompt_n")), loose.count(timings.get("predicted_n"))
    cached, drafted = loose.count(timings.get("cache_n")), loose.count(timings.get("draft_n"))
    if "cache_n" not in timings:
        # ik_llama.cpp gives the slot's length, which lacks the last token.
        cached = max(0, (prompt or loose.count(timings.get("n_past")) + 1 - generated) - read)
    return Observation(
        prompt_tokens=read,
        cached_tokens=cached,
        prefill_seconds=loose.amount(timings.get("prompt_ms")) / 1000,
        generated=generated,
        decode_seconds=loose.amount(timings.get("predicted_ms")) / 1000,
        drafted=drafted,
        accepted=min(drafted, loose.count(timings.get("draft_n_accepted"))),
    )


def timings_at_the_end(reply: bytes) -> Observation:
    """The last in a reply or a stream, which need not be whole. Empty where there are none."""
    with suppress(orjson.JSONDecodeError):
        if found := _TIMINGS.match(reply, max(0, reply.rfind(b'"timings":'))):
            return read_timings(orjson.loads(found[1]))
    return Observation()


def read_vllm_drafts(reply: Mapping[str, Any]) -> tuple[int, int] | None:
    """Tokens drafted, and accepted."""
    counts = loose.mapping(loose.mapping(reply.get("metrics")).get("speculative_decoding"))
    drafted = loose.count(counts.get("num_draft_tokens"))
    accepted = loose.count(counts.get("num_accepted_draft_tokens"))
    return (drafted, min(drafted, accepted)) if counts else None


def joined_timings(
    timings: Mapping[str, Any], first: Observation, tokens: int, so_far: Observation
) -> dict[str, Any]:
    """A continuation's timings as the whole answer's, of which `tokens` came before."""
    rereading_ms = loose.amount(timings.get("prompt_ms"))
    decode_ms = loose.amount(timings.get("predicted_ms")) + 1000 * so_far.decode_seconds
    phases = {
        "prompt": (first.prompt_tokens, 1000 * first.prefill_seconds),
        "predicted": (loose.count(timings.get("predicted_n")) + tokens, decode_ms + rereading_ms),
    }
    joined = {**timings, **({"cache_n": first.cached_tokens} if "cache_n" in timings else {})}
    for phase, (count, ms) in phases.items():
        joined[f"{phase}_n"], joined[f"{phase}_ms"] = count, ms
        joined[f"{phase}_per_token_ms"] = ms / count if count else 0.0
        joined[f"{phase}_per_second"] = 1000 * count / ms if ms else 0.0
    if so_far.drafted:
        joined["draft_n"] = loose.count(timings.get("draft_n")) + so_far.drafted
        joined["draft_n_accepted"] = loose.count(timings.get("draft_n_accepted")) + so_far.accepted
    return joined
