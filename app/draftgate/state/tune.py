"""A line of `tune/journal.jsonl`: one finished run of a sweep, kept so that it can resume."""

from typing import Annotated, Literal

from pydantic import Field

from draftgate.state.base import LARGEST, Amount, Count, Stored

Size = Annotated[int, Field(ge=1, lt=LARGEST)]
# cut: stopped as hopeless. short: too few tokens to trust. looping: the text repeats itself.
Flaw = Literal["cut", "short", "looping"]


class StepState(Stored):
    depth: Size
    content: Literal["prose", "code", "edit"]
    streams: Size
    temperature: Amount | None
    run: Count
    edge: bool


class ObservationState(Stored):
    prompt_tokens: Count
    cached_tokens: Count
    prefill_seconds: Amount
    generated: Count
    decode_seconds: Amount
    drafted: Count
    accepted: Count
    concurrency: Amount
    finished: bool


class SampleState(Stored):
    turn: Literal["first", "follow-up"]
    observation: ObservationState
    flaw: Flaw | None
    answered: bool


class RunState(Stored):
    key: str
    step: StepState
    samples: list[SampleState] = Field(min_length=1)
    seconds: Amount
    time: Amount
    seeded: bool
