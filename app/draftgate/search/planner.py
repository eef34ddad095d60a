"""One model's search. It holds no clock and does no I/O: a driver makes the visits it asks for."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftgate.policy import stored
from draftgate.policy.types import Observation, Situation
from draftgate.search import evidence, proposals, requests, visits
from draftgate.search.candidates import OFF, Candidate, Source
from draftgate.search.evidence import Round, Run, Runs
from draftgate.search.pacing import Pacing
from draftgate.search.requests import Recent, Request
from draftgate.search.standings import Standings
from draftgate.search.visits import FEWEST_REQUESTS, Replay, Visit
from draftgate.search.watch import Watch

MOST_ROUNDS = 10
MOST_FOLLOW_UPS = 18  # candidates beyond the openers
CLOSING_REQUESTS = 4  # that its first candidate runs again
ROUNDS_A_CONVERSATION = 2
FRESH_SHARE = 0.1  # of the kept answers that no round has used, for another to start
ALONE = 1.1  # the most mean streams at which a live run compares with a replay


@dataclass(frozen=True, slots=True)
class Finding:
    """Speed-ups in total time, prefill included: above 1 is faster."""

    candidate: Candidate
    over_typed: float | None
    over_off: float | None


class Search:
    def __init__(
        self,
        typed: Candidate,
        sources: Sequence[Source] = (),
        others: Sequence[Candidate] = (),
        *,
        per_visit: int = visits.MOST_REQUESTS,
        max_tokens: int = visits.LONGEST_ANSWER,
    ) -> None:
        """`others` are the user's other profiles. With no `sources`, nothing is derived."""
        self.typed = self.winner = self._in_use = typed
        self._given = [typed, *others]
        self._sources = {source.key: source for source in sources}
        self._openers = proposals.openers(self._given, self._sources)
        self._per_visit, self._max_tokens = per_visit, max_tokens
        self.recent = Recent()
        self._have_served: set[Candidate] = set()
        self._prompts: list[Request] = []
        self._standings, self._watch, self._pacing = Standings(), Watch(), Pacing()
        self._start()

    def _start(self) -> None:
        self._standings.start_again()
        self._watch.served = 0
        self._sample: list[Request] = []  # of the last round, while that is open
        self._queue: list[Candidate] = []  # those that it began with
        self._used: set[Hashable] = set()
        self._on_prompts = False

    # What the driver tells it.

    def offer_prompts(self, prompts: Sequence[Request]) -> None:
        """Stand-ins, which are replayed until there is traffic."""
        self._prompts = list(prompts)

    def saw(
        self, request: Hashable | None, situation: Situation, on: Candidate, seen: Observation
    ) -> None:
        """A live request has ended. `request` is None if it cannot be replayed."""
        if not (seen.finished and seen.teaches):
            return
        self._watch.served += 1
        self._in_use = on
        self._have_served.add(on)
        entry = Request(request, situation, seen.prompt_tokens, seen.generated)
        self.recent.add(entry, request is not None)
        if (run := Run.of(seen)) and seen.concurrency < ALONE and situation.pin is None:
            self._watch.saw(run, on == self.winner)

    def reject(self, candidate: Candidate, reason: str) -> None:
        """It cannot be used: it does not fit, fails to load or never drafts."""
        times = self._standings.times
        self._standings.rejected[candidate] = reason
        times.pop(candidate, None)
        if self._sample and candidate == self._rounds[-1].reference:
            self._used -= {request.id for request in self._sample}
            self._drop_round()
        if candidate == self.winner:
            first = next(iter(self._usable(self._openers)), self.typed)
            self._crown(min(times, key=times.__getitem__, default=first))

    def resize(self, per_visit: int, max_tokens: int) -> None:
        """Between rounds: a slow machine replays less."""
        self._per_visit, self._max_tokens = per_visit, max_tokens

    def start_again(self) -> None:
        """Measure everything anew, from the winner."""
        self._standings.rejected.clear()
        self._start()

    def interrupted(self) -> None:
        """A request arrived during idle work, and met a load or a lost cache."""
        self._pacing.interrupted()

    def report(self, visit: Visit, replay: Replay, seen: Observation | None) -> bool:
        """Returns whether the visit should go on. `seen` is None where the replay failed."""
        candidate = visit.candidate
        places = [n for n, request in enumerate(self._sample) if request.id == replay.request]
        if not places or candidate != self._next_candidate():
            return False
        round_, runs = self._rounds[-1], self._runs(candidate)
        run = runs[places[0]] = Run.of(seen)
        if candidate != round_.reference and seen and not seen.finished and run is None:
            self._standings.given_up.add(candidate)
        if candidate not in (round_.reference, OFF) and self._standings.is_hopeless(candidate):
            runs.update(dict.fromkeys(self._places_left(runs)))
        if self._places_left(runs):
            return True
        if round_.of(round_.reference):
            self._conclude(closing=runs is round_.again)
        else:  # there is nothing to compare with
            self._drop_round()
        return False

    # What it asks of the driver.

    def idle_wait(self, idle_after: float, return_seconds: float) -> float:
        """Seconds without a request before work may begin that would cost one `return_seconds`."""
        return self._pacing.wait(idle_after, return_seconds)

    def next_visit(self) -> Visit | None:
        """None while there is nothing to learn. A visit may be dropped at any point."""
        if self._is_stale():
            self._watch.rest_longer()
            self._watch.forget_the_winner()
            self._start()
        if not self._sample and not self._open_round():
            return None
        reading = requests.reading(self._prompts if self._on_prompts else self.recent.window)
        self._standings.reading = reading
        candidate = self._next_candidate()
        left = [(place, self._sample[place]) for place in self._places_left(self._runs(candidate))]
        replays = tuple(visits.replays(self._rounds[-1], left, self._max_tokens, reading))
        source = self._sources.get(candidate.source)
        return Visit(candidate, replays, candidate.chained or bool(source and source.ngram))

    def wanted(self) -> set[Hashable]:
        """The live requests that it may yet ask for. The driver can forget the rest."""
        return {request.id for request in (*self.recent.kept, *self._sample)}

    # What it has found.

    @property
    def proven(self) -> Candidate | None:
        """The winner, once it has been compared with anything."""
        times = self._standings.times
        return self.winner if len(times) > 1 and self.winner in times else None

    @property
    def rejected(self) -> Mapping[Candidate, str]:
        return dict(self._standings.rejected)

    def findings(self) -> list[Finding]:
        """Every candidate that has been measured, fastest first."""
        times = self._standings.times
        typed, off = times.get(self.typed), times.get(OFF)
        return [
            Finding(candidate, typed and typed / time, off and off / time)
            for candidate, time in sorted(times.items(), key=lambda item: item[1])
        ]

    def upcoming(self) -> list[Candidate]:
        """What it means to measure, as far as it can tell yet. Empty once it has ended."""
        if self._sample:
            return list(dict.fromkeys(self._unfinished()))
        if not self._rounds:
            # A pause may be short, and what the router has run and left is the least likely.
            left = self._have_served - {self._in_use, OFF}
            usable = sorted(self._usable([self.winner, *self._openers]), key=left.__contains__)
            return usable if len(usable) > 1 else []
        if len(self._rounds) >= MOST_ROUNDS:
            return []
        return [*self._standings.contenders(self.winner, self.typed), *self._follow_ups()]

    def routable(self) -> list[Candidate]:
        """The few that should exist as profiles: the user's own, off and the winner."""
        return list(dict.fromkeys([*self._given, *self._usable([OFF, self.winner])]))

    # Rounds.

    @property
    def _rounds(self) -> list[Round]:
        return self._standings.rounds

    def _usable(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [c for c in dict.fromkeys(candidates) if c not in self._standings.rejected]

    def _is_stale(self) -> bool:
        if self._on_prompts:
            return len(self.recent.kept) >= 2 * FEWEST_REQUESTS
        if self._sample and self._in_use not in self._standings.tried() | {self.winner}:
            return len(self._rounds) == 1  # the router has found one that this has yet to reach
        if self._sample or not self._rounds or self._watch.is_resting:
            return False
        changed = self._watch.has_changed(self._rounds, self.recent.window, not self.upcoming())
        return changed or self._watch.contradicts(evidence.runs_of(self._rounds, self.winner))

    def _open_round(self) -> bool:
        live = len(self.recent.kept) >= FEWEST_REQUESTS and not self._on_prompts
        if not live and self._rounds and not self._on_prompts:
            return False
        fresh = self._fresh(list(self.recent.kept) if live else self._prompts)
        if not fresh or not (queue := self.upcoming()):
            return False
        reference = self._in_use if not self._rounds and self._in_use in queue else self.winner
        rivals = self._standings.contenders(self.winner, self.typed) if self._rounds else queue
        self._queue = [reference, *rivals]
        self._sample = requests.sample(fresh, self._per_visit)
        self._used |= {request.id for request in self._sample}
        self._crown(reference)  # the router may have had to leave the winner
        self._on_prompts = not live
        kinds = [request.kind for request in self._sample]
        conversations = [request.situation.conversation for request in self._sample]
        self._rounds.append(Round(reference, kinds, conversations))
        return True

    def _fresh(self, pool: list[Request]) -> list[Request]:
        """Those that could tell something new. Empty where they are too few for a round."""
        uses = Counter(key for round_ in self._rounds for key in set(round_.conversations))
        fresh = [
            request
            for request in pool
            if request.id not in self._used
            and uses[request.situation.conversation] < ROUNDS_A_CONVERSATION
        ]
        new, whole = (sum(min(r.answer, self._max_tokens) for r in part) for part in (fresh, pool))
        enough = len(fresh) >= min(FEWEST_REQUESTS, self._per_visit) and new >= FRESH_SHARE * whole
        return fresh if enough else []

    def _drop_round(self) -> None:
        self._rounds.pop()
        self._sample = []

    def _unfinished(self) -> Iterator[Candidate]:
        """Of the open round. Follow-ups take a while to work out, and are seldom needed."""
        runs = self._rounds[-1].runs
        yield from (
            candidate
            for candidate in self._usable([*self._queue, *runs])
            if len(runs.get(candidate, ())) < len(self._sample)
        )
        yield from self._follow_ups()

    def _next_candidate(self) -> Candidate:
        return next(self._unfinished(), self._rounds[-1].reference)

    def _runs(self, candidate: Candidate) -> Runs:
        round_ = self._rounds[-1]
        if candidate == round_.reference and not any(self._unfinished()):
            return round_.again
        return round_.runs.setdefault(candidate, {})

    def _places_left(self, runs: Runs) -> list[int]:
        most = CLOSING_REQUESTS if runs is self._rounds[-1].again else None
        return [place for place in range(len(self._sample))[:most] if place not in runs]

    def _follow_ups(self) -> list[Candidate]:
        standings = self._standings
        tried = standings.tried() | standings.rejected.keys()
        room = MOST_FOLLOW_UPS - len(tried - set(self._openers))
        times = {
            c: time for c, time in standings.times.items() if c in tried and standings.may_win(c)
        }
        found = proposals.follow_ups(self._sources, self._rounds, times, standings.rejected)
        derived = [c for c in dict.fromkeys(found) if c not in tried and c not in self._openers]
        return [c for c in self._openers if c not in tried] + derived[: max(0, room)]

    def _conclude(self, closing: bool) -> None:
        """After each visit. What was crowned on the way must hold once the drift is known."""
        round_, standings = self._rounds[-1], self._standings
        if closing:
            round_.close(self._fixed_length(round_.reference))
            self._pacing.round_ended()
            self._sample = []
        if len(round_.runs) < 2:
            return
        if len(self._rounds) == 1 and closing:
            standings.times.clear()  # of an earlier search
        standings.rank()
        self._crown(standings.leader(round_.reference in (*self._given, OFF), self._per_visit))

    def _fixed_length(self, candidate: Candidate) -> int | None:
        source = self._sources.get(candidate.source)
        return candidate.length if source and source.predictable and candidate.is_plain else None

    def _crown(self, winner: Candidate) -> None:
        if winner != self.winner:
            self._watch.forget_the_winner()
        self.winner = self._in_use = winner

    # Across a restart.

    def export(self) -> dict[str, Any]:
        """Numbers and candidates' keys. An open round is left out: its prompts do not last."""
        return {
            **self._standings.export(len(self._rounds) - bool(self._sample)),
            "winner": self.winner.key,
            "counts": [[self._watch.served, self._watch.rest, int(self._on_prompts)]],
        }

    def restore(self, data: Any) -> None:
        """Raises ValueError, and changes nothing, if the data is damaged.

        A source that is new since then will be measured, and one that has gone is forgotten.
        """
        standings = Standings.restore(data)
        winner = Candidate.from_key(data.get("winner"))
        counts = stored.rows(data, "counts", 3, limit=1)
        stored.require(len(counts) == 1 and min(counts[0]) >= 0, "counts")
        served, rest, on_prompts = map(int, counts[0])
        standings.times = {c: time for c, time in standings.times.items() if self._can_run(c)}
        standings.rejected = self._standings.rejected
        self._crown(winner if self._can_run(winner) else self.typed)
        self._start()
        self._standings = standings
        goes_on = bool(standings.rounds) and self.winner == winner
        self._watch.resume(served if goes_on else 0, rest)
        if goes_on:
            self._on_prompts = bool(on_prompts)
        else:
            standings.start_again()

    def _can_run(self, candidate: Candidate) -> bool:
        is_known = proposals.could_propose(candidate, self._sources, self._openers)
        return is_known and candidate not in self._standings.rejected
