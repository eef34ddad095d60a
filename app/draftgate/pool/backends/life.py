"""A backend's life: every state, and every event that changes it. No I/O and no clock."""

from dataclasses import dataclass, replace
from enum import Enum, auto

CRASH_LOOP = 5  # deaths in a row
FIRST_BACKOFF = 0.25
LONGEST_REST = 1800.0
# A process that has run this long, or given this many answers, has shown that it can.
SETTLED_SECONDS, SETTLED_ANSWERS, SETTLED_SECONDS_WITH_AN_ANSWER = 60, 3, 10


class State(Enum):
    STOPPED = "stopped"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    FAILED = "failed"


class Event(Enum):
    LOAD = auto()
    LOADED = auto()
    CROWDED_OUT = auto()  # it ran out of memory beside others
    NO_MEMORY = auto()  # it did so alone, and another program may give some back
    REFUSED = auto()  # the binary does not take its arguments, or its files
    FAILED = auto()  # it did not load for another reason, or an attached server does not answer
    DIED = auto()
    CRASH_LOOP = auto()  # what a death becomes when it is one too many
    RESTED = auto()
    STOP = auto()
    STOPPED = auto()


TRANSITIONS = {
    State.STOPPED: {Event.LOAD: State.STARTING},
    State.STARTING: {
        Event.LOADED: State.READY,
        Event.CROWDED_OUT: State.STOPPED,
        Event.NO_MEMORY: State.FAILED,
        Event.REFUSED: State.FAILED,
        Event.FAILED: State.FAILED,
        Event.DIED: State.STOPPED,
        Event.CRASH_LOOP: State.FAILED,
        Event.STOP: State.STOPPING,
    },
    State.READY: {
        Event.FAILED: State.FAILED,
        Event.DIED: State.STOPPED,
        Event.CRASH_LOOP: State.FAILED,
        Event.STOP: State.STOPPING,
    },
    State.STOPPING: {
        Event.STOP: State.STOPPING,
        Event.STOPPED: State.STOPPED,
        Event.FAILED: State.FAILED,
    },
    State.FAILED: {
        Event.RESTED: State.STOPPED,
        # An attached server is asked again without being loaded.
        Event.LOADED: State.READY,
        Event.FAILED: State.FAILED,
    },
}
# After these, whoever waits for the backend is better served by another.
FAILURES = frozenset({Event.NO_MEMORY, Event.REFUSED, Event.FAILED, Event.DIED})
# No failure is for good. Seconds until the first new try; each later one waits twice as long.
FIRST_REST = {
    Event.FAILED: 10.0,
    Event.CRASH_LOOP: 60.0,
    Event.NO_MEMORY: 300.0,
    Event.REFUSED: LONGEST_REST,
}


@dataclass(frozen=True, slots=True)
class Life:
    state: State
    error: str | None = None  # what is wrong now
    last_error: str | None = None
    deaths: int = 0  # in a row
    failures: int = 0  # of loads, in a row
    restarts: int = 0
    not_before: float = 0.0  # the earliest next load
    loads_alone: bool = False
    lacks_memory: bool = False  # as its last load showed
    ready_since: float | None = None  # None: it has never loaded

    @property
    def is_in_doubt(self) -> bool:
        """It was given up, and has not loaded since."""
        return self.state is not State.READY and (self.failures > 0 or self.deaths >= CRASH_LOOP)

    def after(self, event: Event, now: float, cause: str | None = None, answers: int = 0) -> "Life":
        """`answers` are those given since the load. Raises KeyError for an impossible event."""
        life = replace(self, last_error=cause or self.last_error)
        if event is Event.DIED:
            life = replace(life, deaths=1 + (0 if self._had_settled(now, answers) else self.deaths))
            event = Event.CRASH_LOOP if life.deaths >= CRASH_LOOP else event
        state = TRANSITIONS[self.state][event]
        life = replace(life, state=state, lacks_memory=event is Event.NO_MEMORY)
        match event:
            case Event.LOADED:
                return replace(life, error=None, failures=0, loads_alone=False, ready_since=now)
            case Event.RESTED:  # it may come early, when a device is back
                return replace(life, not_before=now)
            case Event.CROWDED_OUT:
                return replace(life, loads_alone=True)
            case Event.NO_MEMORY | Event.REFUSED | Event.FAILED:
                due = now + _doubled(FIRST_REST[event], self.failures)
                return replace(life, error=cause, failures=self.failures + 1, not_before=due)
            case Event.DIED:
                restarts = self.restarts + (self.state is State.READY)
                due = now + _doubled(FIRST_BACKOFF, life.deaths - 1)
                return replace(life, error=cause, restarts=restarts, not_before=due)
            case Event.CRASH_LOOP:
                cause = f"crash loop, {life.deaths} times in a row: {cause}"
                due = now + _doubled(FIRST_REST[event], life.deaths - CRASH_LOOP)
                return replace(life, error=cause, last_error=cause, not_before=due)
        return life

    def _had_settled(self, now: float, answers: int) -> bool:
        if self.state is not State.READY or self.ready_since is None:
            return False
        enough = SETTLED_SECONDS_WITH_AN_ANSWER if answers else SETTLED_SECONDS
        return answers >= SETTLED_ANSWERS or now - self.ready_since >= enough


def _doubled(first: float, times: int) -> float:
    return min(LONGEST_REST, first * 2.0 ** min(times, 20))
