"""One model's search, with the requests that it may replay. Those never leave memory."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Protocol

from draftgate.engine.client.prompt_cache import PAST_THE_PROMPT
from draftgate.engine.client.server import Server
from draftgate.policy.types import Observation, Situation
from draftgate.pool.backends.life import LONGEST_REST
from draftgate.pool.models.catalogue import Catalogue
from draftgate.search import OFF, Candidate, Request, Search

LARGEST_REQUEST = 4 * 2**20  # bytes
LOSERS_LISTED = 5

_ids = count(1)


class Replayable(Protocol):
    @property
    def size(self) -> int: ...

    async def send(
        self,
        server: Server,
        fields: Mapping[str, float],
        max_tokens: int,
        *,
        cold: bool,
        seconds: float,
    ) -> Observation | None:
        """None where it was refused. Unfinished after `seconds`. Raises UpstreamError."""


@dataclass(frozen=True, slots=True)
class Kept:
    request: Replayable
    situation: Situation


class Searcher:
    def __init__(self, catalogue: Catalogue, stored: Any) -> None:
        """Raises ValueError if what was stored is damaged."""
        self.catalogue = catalogue
        self.search = Search(catalogue.typed, catalogue.sources, catalogue.others)
        self.measuring: Candidate | None = None
        self.has_stand_ins = False
        self.answer_tokens: int | None = None  # where `tune` has stated them
        self.was_cut_short = False  # so the next `tune` goes on with it
        self.advice: dict[Candidate, str] = {}
        self._next_chance, self._rest = math.inf, LONGEST_REST
        self._live: dict[Hashable, Kept] = {}
        self._stand_ins: dict[Hashable, Kept] = {}
        if stored is not None:
            self.search.restore(stored)
        self._rule_out_a_missing_off()

    def take_over(self, old: "Searcher") -> None:
        """Go on with the requests that the last search of this model had kept."""
        self._live, self.search.recent = old._live, old.search.recent
        self.answer_tokens = old.answer_tokens

    def start_again(self) -> None:
        self.search.start_again()
        self.advice.clear()
        self._next_chance = math.inf
        self._rule_out_a_missing_off()

    def owe_a_chance(self, now: float) -> None:
        """To what has run before and was dropped, as another program may hold its memory."""
        if self._next_chance == math.inf:
            self._next_chance, self._rest = now + self._rest, 2 * self._rest

    def note_time(self, now: float) -> None:
        if now >= self._next_chance:
            self.start_again()

    def _rule_out_a_missing_off(self) -> None:
        if not self.catalogue.is_own(OFF):
            self.search.reject(OFF, "the model has no such profile to launch")

    def take_stand_ins(self, prompts: Iterable[tuple[Kept, int]], answer: int) -> None:
        """Each with the tokens that it would have to read."""
        offered = [(next(_ids), kept, read) for kept, read in prompts]
        self._stand_ins, self.has_stand_ins = {key: kept for key, kept, _ in offered}, True
        self.search.offer_prompts(
            [Request(key, kept.situation, read, answer) for key, kept, read in offered]
        )

    def saw(
        self, profile: str, situation: Situation, seen: Observation, request: Replayable
    ) -> None:
        """A live attempt has ended."""
        on = self.search.winner if situation.pin else self.catalogue.candidate_of(profile)
        is_private = self.catalogue.launch.logs_prompts
        if on is None or not seen.finished or is_private:
            return
        key, situation = None, replace(situation)
        is_repeatable = request.size <= LARGEST_REQUEST and seen.generated >= PAST_THE_PROMPT
        if is_repeatable and not situation.images and self.may_draft_for(situation):
            self._live[key := next(_ids)] = Kept(request, situation)
        self.search.saw(key, situation, on, seen)
        wanted = self.search.wanted()
        self._live = {key: kept for key, kept in self._live.items() if key in wanted}

    def may_draft_for(self, situation: Situation) -> bool:
        """By the rules that every derived profile inherits."""
        rules = self.catalogue.parent.config
        is_within = situation.context <= (rules.max_context or situation.context)
        is_its_turn = rules.turns in ("any", situation.turn_kind)
        return is_within and is_its_turn and not situation.needs_baseline

    def kept(self, request: Hashable) -> Kept | None:
        return self._live.get(request) or self._stand_ins.get(request)

    def to_list(self) -> list[Candidate]:
        """The derived ones that are profiles for now: the winner, the next, and the best losers."""
        search, is_own = self.search, self.catalogue.is_own
        measured = [f.candidate for f in search.findings() if not is_own(f.candidate)]
        coming = [] if measured else search.upcoming()
        wanted = dict.fromkeys([search.winner, self.measuring, *coming, *measured[:LOSERS_LISTED]])
        return [c for c in wanted if c and not is_own(c) and c not in search.rejected]

    def describe(self) -> dict[str, Any]:
        search, catalogue = self.search, self.catalogue

        def named(candidate: Candidate) -> dict[str, Any]:
            return {"profile": catalogue.name_of(candidate), "args": catalogue.arguments(candidate)}

        return {
            "command": catalogue.name_of(search.typed),
            "winner": search.proven and catalogue.name_of(search.proven),
            "measuring": self.measuring and catalogue.name_of(self.measuring),
            "upcoming": list(map(catalogue.name_of, search.upcoming())),
            "measured": [
                named(found.candidate)
                | {"ratio": _rounded(found.over_typed), "ratio_to_off": _rounded(found.over_off)}
                for found in search.findings()
            ],
            "dropped": [
                named(candidate) | {"reason": reason}
                for candidate, reason in search.rejected.items()
                if candidate != OFF or catalogue.is_own(OFF)
            ],
        }


def _rounded(ratio: float | None) -> float | None:
    return None if ratio is None else round(ratio, 3)
