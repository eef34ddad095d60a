"""A scenario: what each profile's speed truly is, what switching costs, and the traffic."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from draftgate.bench.simulator.head import LONGEST, config_named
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
Length = Annotated[int, Field(ge=1, le=LONGEST)]
Factor = Annotated[Share, Field(ge=0.01)]
Never = BeforeValidator(lambda value: None if _word(value) == "never" else value)
SLOWING = (39.8 / 32.8 - 1) / (254 * 1024)  # more time for each token of depth, as one report has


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


class Head(_Strict):
    """An MTP head, as reported. What is left out here is filled in."""

    lengths: Annotated[dict[Length, Speed], Field(min_length=1)]
    prose: dict[Length, Speed] = {}  # if given, `lengths` is for code
    accepted: dict[Length, Share] = {}
    p_min: dict[Share, Speed] = {}  # at any one length, and in any unit
    prefill: Speed | None = None

    @model_validator(mode="after")
    def _has_plain_p_min(self) -> Self:
        if self.p_min and 0 not in self.p_min:
            raise ValueError("`p_min` needs the speed at 0, to compare the others with")
        return self


class Episode(_Strict):
    """A stretch of requests in which the machine is slower, or whose text slows one profile."""

    start: int = Field(ge=0)
    requests: int = Field(ge=1)
    speed: Factor
    every: int | None = Field(default=None, ge=1)
    profile: str | None = None

    def covers(self, request: int) -> bool:
        since = request - self.start
        return since >= 0 and (since % self.every if self.every else since) < self.requests


class Workload(_Strict):
    agents: Share = 0.0  # of conversations; the rest are chats
    interleaved: Streams = 1  # conversations open at a time
    prompt: Tokens | None = None  # single turns of this size, in place of conversations
    answer: Annotated[Tokens, Field(le=8000)] | None = None  # in place of log-normal lengths
    days: int | None = Field(default=None, ge=1, le=60)  # of an agent's work, in place of the above
    thinking: Switch = False  # on those days


WORKLOADS = {
    "chats": Workload(),
    "mixed": Workload(agents=0.1, interleaved=4),
    "agents": Workload(agents=0.5),
}
WORKDAYS = {"workday": Workload(days=3), "workday-thinking": Workload(days=3, thinking=True)}


def _named_workloads(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    names = [str(_word(name)) for name in _listed(value)]
    known = WORKLOADS | WORKDAYS
    if not set(names) <= set(known):
        raise ValueError(f"expected some of {', '.join(known)}, or a mapping of your own")
    return {name: known[name] for name in names}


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
    head: Head | None = None  # the search derives configs from it
    typed: str | None = None  # the user's command; by default, the first profile
    prefill: Speed  # tokens a second, where a profile gives none
    overhead: Seconds = 0.0  # of every prefill
    slowing: Share = SLOWING * 100_000  # more time a token, for 100,000 tokens of context
    episodes: Annotated[tuple[Episode, ...], BeforeValidator(_listed), Field(max_length=64)] = ()
    slots: Streams | None = None  # of each process; by default, enough
    idle_after: Annotated[Seconds | None, Never] = 120.0
    slow_spells: Share = 0.0  # of idle minutes, in which the machine runs at half speed
    stalls: Share = 0.0  # of replays, which stop for 15 s
    processes: int | None = Field(default=None, ge=1)  # that fit at once; by default, all
    toggle: Switch = False  # one process serves every profile
    load: Seconds = 8.0
    handoff: Switch = True
    after_handoff: Factor = 1.0  # of its speed that a drafter keeps
    unrescuable: Share = 0.0  # of agents' turns
    guess: Share = 0.85  # how often the policy is told the true content
    tools: Switch = False  # agents send tools, and so their content looks the same to the policy
    probe: Switch = True  # `off` is measured briefly at start-up
    probe_speed: Factor = 1.0  # of its true speed that the probe sees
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

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        for name in (self.typed, *(episode.profile for episode in self.episodes)):
            if name is not None:
                self.check_name(name)
        return self

    def check_name(self, name: str) -> None:
        if name not in self.profiles and not (self.head and config_named(name)):
            configs = ", or a config of the head such as n4 or n4-p0.85" if self.head else ""
            raise ValueError(f"{name!r} is not one of {', '.join(self.profiles)}{configs}")

    @property
    def listed(self) -> list[str]:
        """The profiles that the user has, the typed command first."""
        return list(dict.fromkeys([*filter(None, [self.typed]), *self.profiles]))

    def varied(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
