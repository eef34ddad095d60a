"""A scenario: what each profile's speed truly is, what switching costs, and the traffic."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from draftgate.config import values

OFF = "off"
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _no_truth(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Switch = Annotated[bool, BeforeValidator(lambda value: _SWITCHES.get(str(_word(value)), value))]
Speed = Annotated[float, BeforeValidator(_no_truth), Field(ge=0.01, le=1e6)]
Share = Annotated[float, BeforeValidator(values.parse_share), Field(ge=0, le=1)]
Seconds = Annotated[float, BeforeValidator(values.parse_seconds), Field(le=86_400)]
Tokens = Annotated[int, BeforeValidator(values.parse_context), Field(le=1 << 20)]
Streams = Annotated[int, Field(ge=1, le=64)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, value: Any) -> Any:
        """A key with nothing after it is as good as left out."""
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None}


class SpeedRow(_Strict):
    """Decode speed where all of its conditions hold. The last row that applies counts."""

    speed: Speed  # tokens a second, over all streams together
    above: Tokens = 0  # of context
    turn: Annotated[Literal["first", "follow-up", "any"], BeforeValidator(_word)] = "any"
    content: Annotated[Literal["code", "prose", "any"], BeforeValidator(_word)] = "any"
    streams: Streams = 1  # or more
    from_request: int = Field(default=0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: Any) -> Any:
        return value if isinstance(value, dict | SpeedRow) else {"speed": value}


class ProfileSpeeds(_Strict):
    decode: Annotated[tuple[SpeedRow, ...], BeforeValidator(_listed), Field(max_length=64)]
    prefill: Speed | None = None
    max_context: Tokens | None = None
    turns: Annotated[Literal["first", "follow-up", "any"], BeforeValidator(_word)] = "any"

    @model_validator(mode="before")
    @classmethod
    def _from_decode(cls, value: Any) -> Any:
        return value if isinstance(value, dict | ProfileSpeeds) else {"decode": value}

    @model_validator(mode="after")
    def _starts_general(self) -> Self:
        if not self.decode or self.decode[0] != SpeedRow(speed=self.decode[0].speed):
            raise ValueError("`decode` must start with a speed that has no conditions")
        return self

    def speed(self, depth: float, follow_up: bool, code: bool, streams: int, request: int) -> float:
        """Tokens a second for each stream, before noise and the slowing with depth."""
        turn, content = "first" if follow_up else "follow-up", "prose" if code else "code"
        for row in reversed(self.decode):
            reached = depth >= row.above and streams >= row.streams and request >= row.from_request
            if reached and row.turn != turn and row.content != content:
                break
        return row.speed / streams


class Workload(_Strict):
    agents: Share = 0.0  # of conversations; the rest are chats
    interleaved: Streams = 1  # conversations open at a time
    prompt: Tokens | None = None  # single turns of this size, in place of conversations
    answer: Annotated[Tokens, Field(le=8000)] | None = None  # in place of log-normal lengths


WORKLOADS = {
    "chats": Workload(),
    "mixed": Workload(agents=0.1, interleaved=4),
    "agents": Workload(agents=0.5),
}


def _named_workloads(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    names = [str(_word(name)) for name in _listed(value)]
    if not set(names) <= set(WORKLOADS):
        raise ValueError(f"expected some of {', '.join(WORKLOADS)}, or a mapping of your own")
    return {name: WORKLOADS[name] for name in names}


def _off_in_any_case(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    named = {OFF if _word(name) == OFF else name: speeds for name, speeds in value.items()}
    if len(named) < len(value):
        raise ValueError("`off` is there twice. Keep one")
    return named


class Scenario(_Strict):
    about: str = ""
    profiles: Annotated[
        dict[str, ProfileSpeeds], BeforeValidator(_off_in_any_case), Field(max_length=16)
    ]
    prefill: Speed  # tokens a second, where a profile gives none
    processes: int | None = Field(default=None, ge=1)  # that fit at once; by default, all
    toggle: Switch = False  # one process serves every profile
    load: Seconds = 8.0
    handoff: Switch = True
    after_handoff: Annotated[Share, Field(ge=0.01)] = 1.0  # of its speed that a drafter keeps
    unrescuable: Share = 0.0  # of agents' turns
    guess: Share = 0.85  # how often the policy is told the true content
    tools: Switch = False  # agents send tools, and so their content looks the same to the policy
    probe: Switch = True  # `off` is measured briefly at start-up
    tuned: Switch = False  # `draftgate tune` has been run
    clients: Annotated[
        tuple[Streams, ...], BeforeValidator(_listed), Field(min_length=1, max_length=64)
    ] = (1,)  # at a time, changing to the next figure every 50 requests
    time_sliced: Switch = False  # busy processes take turns on the device
    workloads: Annotated[
        dict[str, Workload], BeforeValidator(_named_workloads), Field(min_length=1, max_length=16)
    ] = WORKLOADS
    requests: int = Field(default=500, ge=1, le=100_000)
    seeds: int = Field(default=5, ge=1, le=1000)

    @model_validator(mode="after")
    def _has_off(self) -> Self:
        off = self.profiles.get(OFF)
        if off is None:
            raise ValueError("`profiles` needs one named `off`, with speculation off")
        if off.max_context is not None or off.turns != "any":
            raise ValueError("`off` must be able to serve every request. Remove its rules")
        return self

    def varied(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
