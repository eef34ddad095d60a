"""One attempt's tokens and times: as the backend reports them, or else by the gateway's clock."""

from dataclasses import dataclass
from typing import Any

from draftgate import loose
from draftgate.engine.client.timings import (
    read_progress,
    read_timings,
    read_vllm_drafts,
    timings_in,
)
from draftgate.policy.types import Observation

# A whole reply timed from outside includes its prefill, which a short answer would not outweigh.
_LEAST_FOR_THE_CLOCK = 16
_MOST_TOKENS_A_FRAME = 16


@dataclass(slots=True)
class Meter:
    began: float
    now: float
    first_token: float | None = None
    last_token: float = 0.0
    frames: int = 0  # that carried output; llama-server sends one a token
    client_seconds: float = 0.0  # spent waiting for a slow client
    prompt: int = 0  # tokens in all, cached ones included
    cached: int = 0
    read: int | None = None  # of them, by the last progress report
    read_seconds: float = 0.0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    timings: dict[str, Any] | None = None

    def token(self) -> None:
        self.frames += 1
        self.last_token = self.now
        if self.first_token is None:
            self.first_token = self.now

    def progress(self, report: dict[str, Any]) -> None:
        self.prompt, self.cached, self.read, self.read_seconds = read_progress(report)

    def usage(self, usage: dict[str, Any]) -> None:
        """In the shape of any of the APIs."""
        if "cache_read_input_tokens" in usage:
            self.cached = loose.count(usage["cache_read_input_tokens"])
            self.prompt = self.cached + loose.count(usage.get("input_tokens"))
        elif prompt := loose.count(usage.get("prompt_tokens") or usage.get("input_tokens")):
            details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
            cached = loose.count(loose.mapping(details).get("cached_tokens"))
            self.prompt, self.cached = prompt, min(prompt, cached or self.cached)
        generated = usage.get("completion_tokens") or usage.get("output_tokens")
        self.generated = loose.count(generated) or self.generated

    def note_timings(self, event: dict[str, Any]) -> None:
        self.timings = timings_in(event) or self.timings

    def totals(self, reply: dict[str, Any]) -> None:
        """From a whole reply, or a stream's last events."""
        self.usage(loose.mapping(reply.get("usage")))
        self.note_timings(reply)
        self.drafted, self.accepted = read_vllm_drafts(reply) or (self.drafted, self.accepted)

    def observation(self) -> Observation:
        if self.timings:
            return read_timings(self.timings, self.prompt)
        seen = Observation(drafted=self.drafted, accepted=self.accepted)
        seen.generated = self.generated or self.frames
        read = self.prompt if seen.generated else self.read or 0
        seen.cached_tokens = min(self.cached, read)
        seen.prompt_tokens = read - seen.cached_tokens
        if self.first_token is not None:
            seen.prefill_seconds = self.read_seconds or self.first_token - self.began
            seen.decode_seconds = self.last_token - self.first_token
            held_back = seen.generated > _MOST_TOKENS_A_FRAME * self.frames
            seen.teaches = not held_back and self.client_seconds <= 0.01 + 0.2 * seen.decode_seconds
        elif seen.generated:
            seen.decode_seconds = self.now - self.began
            seen.teaches = seen.generated >= _LEAST_FOR_THE_CLOCK
        else:
            seen.prefill_seconds = (
                self.read_seconds if seen.prompt_tokens else self.now - self.began
            )
        return seen
