"""Divide the time of a request that has ended: on the command, on another config, and waiting."""

from collections.abc import Sequence
from typing import NamedTuple

from draftgate.policy.types import Observation, Situation
from draftgate.search.candidates import Candidate
from draftgate.search.requests import Request


class Part(NamedTuple):
    """One attempt at a request."""

    on: Candidate | None  # None for a profile that cannot be replayed on
    is_command: bool
    seen: Observation
    lost: int  # prompt tokens that it read again, and that the bare command would have had cached


class Served(NamedTuple):
    request: Request  # with the times of the attempt that wrote most of it off the command
    on: Candidate | None
    is_command: bool  # all of it ran on the command
    on_command: float  # seconds of its other attempts
    waited: float  # seconds of work that the bare command would not have had to do


def divide(body: object, situation: Situation, parts: Sequence[Part]) -> Served:
    """Whatever cannot be shown to be the command's work too counts as a wait."""
    written = [part for part in parts if part.seen.generated] or [parts[-1]]
    main = max(written, key=lambda part: (not part.is_command, part.seen.generated))
    # The prompt had to be read once. Every later attempt reads it again.
    first = written[0]
    read = max(0, first.seen.prompt_tokens - first.lost)
    reading = first.seen.prefill_seconds * (read / (read + first.lost) if first.lost else 1.0)
    prefill = reading if first is main or not first.is_command else 0.0
    on_command = reading - prefill
    on_command += sum([p.seen.decode_seconds for p in written if p.is_command and p is not main])
    seen = main.seen
    whole = sum([part.seen.prefill_seconds + part.seen.decode_seconds for part in parts])
    waited = max(0.0, whole - prefill - seen.decode_seconds - on_command)
    times = prefill, seen.decode_seconds, max(1, round(seen.concurrency))
    request = Request(body, situation, read, seen.generated, *times)
    return Served(request, main.on, main.is_command, on_command, waited)
