"""What live requests have taught the policy. It holds numbers only, in rows."""

from typing import Annotated, NamedTuple

from pydantic import Field

from draftgate.state.base import LARGEST, Amount, Count, Number, Stored

MOST_ROWS = 20_000
BANDS = 12  # of context, each twice as deep as the one before
CONTENTS = 4  # kinds of answer

AtLeastOne = Annotated[float, Field(ge=1, lt=LARGEST)]
Measured = Annotated[float, Field(gt=0, lt=LARGEST)]
Band = Annotated[int, Field(ge=0, lt=BANDS)]
# Tools, follow-up, band, turns seen there, and how many went on to each band.
StageRow = Annotated[list[Amount], Field(min_length=4 + BANDS, max_length=4 + BANDS)]
Seconds = Annotated[list[tuple[Amount]], Field(max_length=1)]  # empty until it has been measured


class DecodeRow(NamedTuple):
    """One answer: its situation, and then its speed."""

    depth: AtLeastOne
    follow_up: bool
    content: Annotated[int, Field(ge=0, lt=CONTENTS)]
    temperature: Annotated[float, Field(ge=0, le=1.5)]
    images: bool
    load: AtLeastOne
    apart: Annotated[float, Field(ge=0, le=1)]
    handed_off: bool
    unused: Number
    log_pace: Annotated[float, Field(gt=-99, lt=99)]
    tokens: AtLeastOne
    age: Amount  # in requests
    repeats: Amount
    extra_variance: Amount


class TableRow(NamedTuple):
    band: Annotated[int, Field(ge=1, lt=LARGEST)]  # its upper edge, in tokens
    follow_up: bool
    requests: Annotated[int, Field(ge=1, lt=LARGEST)]
    steps: Measured
    decode_seconds: Measured
    drafted: Amount
    accepted: Amount
    prompt_tokens: Amount
    prefill_seconds: Amount


class PrefillRow(NamedTuple):
    tokens: AtLeastOne
    cached: Amount
    load: AtLeastOne
    seconds: Annotated[float, Field(gt=1e-9, lt=LARGEST)]


class ProfileState(Stored):
    noise: list[tuple[Annotated[float, Field(ge=1e-4, le=1e4)]]] = Field(max_length=1)
    decode: list[DecodeRow] = Field(max_length=200)
    table: list[TableRow] = Field(max_length=MOST_ROWS)
    prefill: list[PrefillRow] = Field(max_length=200)
    load: Seconds
    use: list[tuple[Count, Number]] = Field(max_length=1)  # whether it has served; nothing


class TrafficState(Stored):
    gap: list[tuple[Annotated[float, Field(ge=1, le=64)]]] = Field(max_length=1)
    answers: list[tuple[Amount, Amount]] = Field(max_length=CONTENTS)  # their count, their tokens
    growth: list[tuple[Band, Amount]] = Field(max_length=BANDS)
    stages: list[StageRow] = Field(max_length=MOST_ROWS)
    handoff: Seconds
