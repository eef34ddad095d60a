"""llama-server's `timings` as an observation."""

from typing import Any

from draftgate import loose
from draftgate.routing.types import Observation


def read_timings(timings: dict[str, Any]) -> Observation:
    drafted = loose.count(timings.get("draft_n"))
    return Observation(
        prompt_tokens=loose.count(timings.get("prompt_n")),
        cached_tokens=loose.count(timings.get("cache_n")),
        prefill_seconds=loose.amount(timings.get("prompt_ms")) / 1000,
        generated=loose.count(timings.get("predicted_n")),
        decode_seconds=loose.amount(timings.get("predicted_ms")) / 1000,
        drafted=drafted,
        accepted=min(drafted, loose.count(timings.get("draft_n_accepted"))),
    )
