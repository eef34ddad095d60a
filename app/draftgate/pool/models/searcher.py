"""One model's search: its planner, with the profile that each candidate is."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any, Protocol, cast

from draftgate.engine.client.server import Server
from draftgate.policy.types import Observation, Situation
from draftgate.pool.backends.life import LONGEST_REST
from draftgate.pool.models.catalogue import Catalogue
from draftgate.search import OFF, Candidate
from draftgate.search.jobs import Replay
from draftgate.search.planner import Planner
from draftgate.search.requests import Request
from draftgate.state.search import SearchState

LARGEST_REQUEST = 4 * 2**20  # bytes
LOSERS_LISTED = 5
DEATHS_ALLOWED = 2  # of one candidate in a row; a single one may have come from outside


class Replayable(Protocol):
    """A request that can be sent again. It never leaves memory."""

    @property
    def size(self) -> int: ...

    def plain_body(self, server: Server) -> dict[str, Any]:
        """In the form of a chat or a text completion, where it has one."""

    async def send(
        self, server: Server, fields: Mapping[str, float], replay: Replay
    ) -> Observation | None:
        """None where it was refused. Unfinished past a limit. Raises UpstreamError."""

    async def breaks_a_call(
        self, server: Server, fields: Mapping[str, float], max_tokens: int, timeout: float
    ) -> bool:
        """Whether its greedy answer holds a tool call that cannot be read."""


def body_of(request: Request) -> Replayable:
    return cast(Replayable, request.body)


class Searcher:
    def __init__(self, catalogue: Catalogue, stored: SearchState | None) -> None:
        """Raises ValueError if what was stored is damaged."""
        self.catalogue = catalogue
        self.name_of = cache(catalogue.name_of)
        self.planner = Planner(catalogue.typed, catalogue.sources, catalogue.others)
        self.measuring: Candidate | None = None
        self.obstacle: str | None = None  # what put the latest idle work off, as a clause
        self.has_stand_ins = False
        self.was_cut_short = False  # so the next `tune` goes on with it
        self.retry_at: float | None = None  # for what has run before, and was then dropped
        self._rest = LONGEST_REST
        self._deaths: Counter[Candidate] = Counter()
        if stored:
            self.planner.restore(stored)

    def take_over(self, old: "Searcher") -> None:
        """Go on with a search of the same command whose drafters have changed."""
        self.planner.take_over(old.planner)
        self.was_cut_short, self._deaths = old.was_cut_short, old._deaths

    def begin_tune(self, max_tokens: int | None, *, fresh: bool) -> None:
        self.planner.max_tokens, self.has_stand_ins = max_tokens, False
        if fresh:
            self.planner.dropped.clear()
            self.planner.checked.clear()
        self.planner.allow_stand_ins()
        self.planner.retry()
        if fresh or not (self.was_cut_short or self.planner.upcoming()):
            self.planner.start_again()
        self.was_cut_short = True

    def has_run_well(self, candidate: Candidate) -> None:
        del self._deaths[candidate], self._deaths[self.planner.command]

    def has_died_too_often(self, candidate: Candidate) -> bool:
        self._deaths[candidate] += 1
        return self._deaths[candidate] >= DEATHS_ALLOWED

    def drop(self, candidate: Candidate, reason: str, now: float, *, is_broken: bool) -> None:
        """What has run before gets another try, since another program may hold its memory."""
        planner = self.planner
        has_run = candidate in (planner.command, planner.winner, *planner.standings.comparisons)
        lasting = is_broken and not (has_run or self.catalogue.is_own(candidate))
        planner.drop(candidate, reason, lasting=lasting)
        del self._deaths[candidate]
        if has_run and self.retry_at is None:
            self.retry_at, self._rest = now + self._rest, 2 * self._rest

    def note_time(self, now: float) -> None:
        if self.retry_at is not None and now >= self.retry_at:
            self.retry_at = None
            self.planner.retry()

    def may_replay(self, request: Replayable, situation: Situation) -> bool:
        """Derived profiles inherit the first one's rules, so only what these let through."""
        rules = self.catalogue.parent.config
        is_within = situation.context <= (rules.max_context or situation.context)
        is_allowed = is_within and rules.turns in ("any", situation.turn_kind)
        is_plain = not (situation.needs_baseline or situation.images)
        is_private = self.catalogue.launch.logs_prompts
        return is_allowed and is_plain and request.size <= LARGEST_REQUEST and not is_private

    def to_list(self) -> list[Candidate]:
        """The derived ones that are profiles for now: the winner, the next, and the best losers."""
        planner, is_own = self.planner, self.catalogue.is_own
        measured = [c for c in planner.standings.rivals() if not is_own(c)]
        coming = [] if measured else planner.upcoming()
        wanted = dict.fromkeys([planner.winner, self.measuring, *coming, *measured[:LOSERS_LISTED]])
        return [c for c in wanted if c and not is_own(c) and c not in planner.dropped]

    def speed_up(
        self, candidate: Candidate, over: Candidate | None = None
    ) -> tuple[float, float, float] | None:
        """Over the command, unless another is given. With the ends of its interval."""
        found = self.planner.standings.shown(candidate, over or self.planner.command)
        return found.speed_up() if found else None

    def advice(self) -> list[str]:
        planner, name_of = self.planner, self.name_of
        no_room = [(c, d) for c, d in planner.dropped.items() if "does not fit" in d.reason]
        wrong = [(c, why) for c, why in planner.checked.items() if self.catalogue.is_own(c)]
        return [f"{name_of(c)} is dropped, as {drop.reason}." for c, drop in no_room] + [
            f"Your profile {name_of(c)} may be broken, as {why}. Compare it with the profile off."
            for c, why in wrong
            if why
        ]

    def describe(self) -> dict[str, Any]:
        planner, name_of = self.planner, self.name_of
        found = [planner.command, planner.winner, *planner.standings.comparisons]
        rows = list(map(self._row, dict.fromkeys([*found, *planner.estimates])))
        return {
            "command": name_of(planner.command),
            "winner": name_of(planner.winner) if planner.has_measured else None,
            "measuring": self.measuring and name_of(self.measuring),
            "upcoming": list(map(name_of, planner.upcoming())),
            "measured": sorted(rows, key=lambda row: -(row["ratio"] or 0)) * planner.has_measured,
            "dropped": [
                self._named(candidate) | {"reason": drop.reason}
                for candidate, drop in planner.dropped.items()
            ],
        }

    def _row(self, candidate: Candidate) -> dict[str, Any]:
        planner = self.planner
        found = planner.standings.shown(candidate, planner.command)
        own = (1.0 if candidate == planner.command else None, None, None)
        ratio, low, high = (n and round(n, 3) for n in (found.speed_up() if found else own))
        to_off = self.speed_up(candidate, OFF)
        estimate = planner.estimates.get(candidate)
        return self._named(candidate) | {
            "ratio": ratio,
            "low": low,
            "high": high,
            "requests": found.requests if found else 0,
            "ratio_to_off": 1.0 if candidate == OFF else to_off and round(to_off[0], 3),
            **({"earlier_estimate": round(estimate, 3)} if estimate else {}),
        }

    def _named(self, candidate: Candidate) -> dict[str, Any]:
        return {"profile": self.name_of(candidate), "args": self.catalogue.arguments(candidate)}
