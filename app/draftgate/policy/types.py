"""What the policy is told and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

Turn = Literal["first", "follow-up"]
SMALLEST_BAND = 512  # tokens; under it, depth has no effect on speed


def band_of(context: int) -> int:
    """The upper edge of the context band: a power of two from 512 up."""
    return max(SMALLEST_BAND, 1 << (context - 1).bit_length())


class Content(StrEnum):
    """The kind of answer that a request seems to ask for: a guess from its text."""

    PROSE = "prose"
    CODE = "code"
    EDIT = "edit"
    TOOL = "tool"


class Reason(StrEnum):
    PINNED = "pinned"
    RULE = "rule"
    REQUIRED = "required"
    BEST = "best"
    EXPLORE = "explore"
    FAILOVER = "failover"


@dataclass(frozen=True, slots=True)
class Profile:
    """A profile as the policy knows it. The name is an opaque key."""

    name: str
    baseline: bool = False  # speculation is off
    max_context: int | None = None
    turns: Literal["first", "follow-up", "any"] = "any"
    min_acceptance: float | None = None


@dataclass(slots=True)
class Situation:
    """What is known of a request before it runs."""

    conversation: int  # the same on every turn of one conversation
    context: int  # prompt tokens
    turn: int = 0  # finished assistant turns in the history
    content: Content = Content.PROSE
    temperature: float | None = None  # None: the server's default
    images: bool = False
    tools: bool = False
    max_tokens: int | None = None
    rescuable: bool = True  # may move after its first token
    needs_baseline: bool = False  # drafting would corrupt it, as it does logprobs
    pin: str | None = None

    @property
    def turn_kind(self) -> Turn:
        return "follow-up" if self.turn else "first"


@dataclass(slots=True)
class Option:
    """One profile that can serve, as the pool sees it at dispatch."""

    profile: str
    backend: str  # shared by profiles that toggle
    resident: bool = True
    slots: int = 1
    running: int = 0  # requests on this backend now
    waiting: int = 0  # requests ahead in the queue that wait for this backend
    cached: int = 0  # tokens of this prompt that the backend is believed to hold
    movable: int = 0  # tokens that a hand-off would bring here; 0 where none is possible
    handoff: bool = False  # as far as is known, caches can move into and out of this backend
    evicts: tuple[str, ...] = ()  # backends that must stop before this one can load


@dataclass(slots=True)
class HeldCache:
    """Another conversation's cache, which stopping its backend would put at risk."""

    conversation: int
    backend: str
    tokens: int
    turn: int
    idle_seconds: float
    movable: bool  # it would be saved, not lost


@dataclass(slots=True)
class Snapshot:
    now: float  # seconds on a monotonic clock
    options: Sequence[Option]  # in the user's order; failed profiles are left out
    running: int = 0  # other requests running anywhere on the box
    waiting: int = 0  # other requests of this model in the queue
    held: Sequence[HeldCache] = ()  # filled only when some option evicts
    winner: str | None = None  # the profile that replays have chosen, once there have been any


@dataclass(slots=True)
class Decision:
    profile: str
    reason: Reason
    predicted: Mapping[str, float] = field(default_factory=dict)  # seconds to finish, by profile
    expected_tokens: int = 0
    reread: bool = False  # reading the prompt again beats the hand-off that is on offer
    choice: object = field(default=None, repr=False, compare=False)  # the policy's own `Choice`


@dataclass(slots=True)
class Progress:
    """How far a running attempt has come. Seconds leave out time lost to a slow client."""

    prefill_seconds: float
    prefilled: int | None  # prompt tokens computed so far; None where the backend does not say
    to_prefill: int  # prompt tokens that were not cached, the computed ones included
    generated: int = 0
    decode_seconds: float = 0.0  # since the first token
    batch: int | None = None  # tokens from one report of `prefilled` to the next


@dataclass(slots=True)
class Observation:
    """What one attempt showed."""

    prompt_tokens: int = 0  # computed
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    generated: int = 0
    decode_seconds: float = 0.0  # from the first token to the last: `generated - 1` steps
    drafted: int = 0
    accepted: int = 0
    concurrency: float = 1.0  # mean number of requests running on the box, this one included
    handed_off: bool = False  # the prefix came by hand-off, so a model drafter has not seen it
    finished: bool = True  # False: moved, cancelled or failed, so the answer's length is unknown
    teaches: bool = True  # False: speeds are not representative (ignore_eos, lora, a slow client)

    @property
    def tokens_per_second(self) -> float | None:
        if self.generated < 2 or self.decode_seconds <= 0:
            return None
        return (self.generated - 1) / self.decode_seconds

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None


@dataclass(frozen=True, slots=True)
class SpeedRow:
    """One line of the learned table."""

    context: int
    turn: Turn
    requests: int
    tokens_per_second: float
    acceptance: float | None
    prefill_tokens_per_second: float | None = None


class NoProfile(Exception):
    """The rules, or what the request requires, leave no profile. The message says which."""
