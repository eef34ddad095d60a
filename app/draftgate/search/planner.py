"""What to replay next, and what follows from it. The winner is held here and nowhere else.

A candidate is tried beside the user's command. If it leads, it is confirmed on other requests,
and its answers are checked. Then it is the winner, and audits keep comparing it with the command.

On deep traffic a full round can outlast a pause. So each drafter gets a *first look*: a short round
that both tries and confirms it. Full rounds follow.
"""

import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from draftgate.search import proposals
from draftgate.search.audit import Audit, Key
from draftgate.search.candidates import OFF, Candidate, Source
from draftgate.search.changes import LATEST, Changes
from draftgate.search.jobs import AnswerCheck, Job, Step, Task
from draftgate.search.requests import FEWEST, KEPT, Recent, Request, draw, draw_first_look
from draftgate.search.rounds import Limits, Round
from draftgate.search.standings import LARGE_LEAD, LIKELY, Standings
from draftgate.state.search import Comparison, Kind, SearchState

MOST_FOLLOW_UPS = 18  # candidates beyond the first of each drafter
DEEPER = 1.25  # times the depth at which a conversation was replayed, past which it is new again
FRESH_SHARE = 0.1  # of the kept answers' tokens that must be new to a candidate for another round
# Times as long as the quickest known, after which a replay is ended:
PATIENCE = 3.0
SLOWEST_READER = 10.0  # in prefill; no gain in decode is worth more
SLOWEST_IN_AN_AUDIT = 30.0  # in prefill, since the verdict must know how slow a slow command is
FIRST_LOOK_SHARE = 0.4  # of PATIENCE in decode, since a first look has to fit into a pause
FAR_OUT = 1.2  # times the winner's decode speed, predicted for a length that may gain much
MOST_FAILURES = 4  # comparisons in a row that taught nothing, before their candidate has to wait


@dataclass(frozen=True, slots=True)
class Drop:
    reason: str
    lasting: bool  # until the candidate's files or the binary change


def _rank(task: Task) -> int:
    """An audit goes before the part of the search that can wait."""
    return 1 if task.batch else 0 if task.urgent else 2


class Planner:
    def __init__(
        self, command: Candidate, sources: Sequence[Source] = (), others: Sequence[Candidate] = ()
    ) -> None:
        """`others` are the user's other profiles. With no `sources`, nothing is derived."""
        self.standings = Standings(command)
        self.dropped: dict[Candidate, Drop] = {}
        self.checked: dict[Candidate, str | None] = {}  # what is wrong with its answers
        self.estimates: dict[Candidate, float] = {}  # of an earlier release, until one is measured
        self.max_tokens: int | None = None  # of a replayed answer, where `tune` states it
        self.failures: Counter[Candidate] = Counter()
        self.has_measured = False
        self.live = Recent()
        self._given = [command, *others]
        self._sources = {source.key: source for source in sources}
        self._openers = proposals.openers(self._given, self._sources)
        self._stand_ins, self._changes = Recent(), Changes()
        self._on_stand_ins = False
        self._kinds: set[Kind] = set()
        self._is_in_doubt = False  # another config may have become faster than the winner
        self._outdated: set[Candidate] = set()  # measured before the traffic seemed to change
        self._seen_briefly: set[Candidate] = set()  # only in a first look
        self._depths: dict[Candidate, dict[int, int]] = {}  # replayed, by conversation
        self._new: Counter[Candidate] = Counter()  # comparisons since the latest live request
        self._round: Round | None = None
        self._rounds = self._seen = 0
        self._latest_on: Candidate | None = None  # what served the latest live request

    @property
    def command(self) -> Candidate:
        return self.standings.command

    @property
    def winner(self) -> Candidate:
        return self.standings.winner

    @property
    def has_off(self) -> bool:
        return OFF in self._given and OFF not in self.dropped

    # What the driver tells it.

    def offer_stand_ins(self, requests: Iterable[Request]) -> None:
        """They are replayed until there is traffic."""
        self._stand_ins = Recent()
        for request in requests:
            self._stand_ins.add(request)

    def saw(self, request: Request, on: Candidate | None) -> None:
        """A live request has ended."""
        self.live.add(request)
        self._seen, self._latest_on = self._seen + 1, on
        self._new.clear()
        if not self._seen % LATEST:
            self.failures.clear()  # the fault may have lain in the requests, or in the moment
        if self._on_stand_ins and len(self.live) >= 2 * FEWEST:
            self.start_again()
            self.standings.comparisons.clear()
        if request.is_replayable and self.standings.comparisons and not self._on_stand_ins:
            changes = self._changes
            changes.add(request, on_winner=on == self.winner)
            has_left = changes.has_left_the_winner()
            in_doubt = has_left or changes.has_new_pace()
            if not changes.is_resting and (in_doubt or changes.has_new_kinds(self._kinds)):
                self._is_in_doubt |= has_left or (in_doubt and self.winner != self.command)
                self._outdated = set(self.standings.comparisons)
                self.live.keep_latest(2 * LATEST)
                changes.rest()

    def drop(self, candidate: Candidate, reason: str, *, lasting: bool = False) -> None:
        """It cannot be used: it does not fit, fails to load, crashes or never drafts."""
        self.dropped[candidate] = Drop(reason, lasting)
        self.standings.comparisons.pop(candidate, None)
        if candidate == self.winner:
            self._crown(self.command)

    def retry(self) -> None:
        """Give another try to all that failed for a reason which may have passed."""
        self.dropped = {c: drop for c, drop in self.dropped.items() if drop.lasting}
        self.failures.clear()

    def start_again(self) -> None:
        """The winner serves on, and every other candidate is measured anew."""
        self.retry()
        self.standings.forget_the_losers()
        self._changes.rest()
        self._on_stand_ins, self._round = False, None

    def allow_stand_ins(self) -> None:
        """For `tune`, which cannot wait for traffic. The two kinds of figure are never mixed."""
        if self._kinds and len(self.live) < 2 * FEWEST:
            self._kinds.clear()
            self.standings.comparisons.clear()

    def end_spell(self) -> None:
        """What runs after a break is not compared with what ran before it."""
        self._round = None

    # What it asks of the driver.

    def tasks(self, audit: Audit, *, winner_is_out: bool = False) -> list[Task]:
        """All that could be done now, the most useful first."""
        if self.command in self.dropped:
            return []
        # An audit of the winner also shows whether it still leads.
        urgent = not audit.totals.audited or self._is_in_doubt
        audit.give_up(lambda on: on in self.dropped or not self._belongs(on))
        audits = [Task(Step.AUDIT, key[0], urgent, key) for key in audit.due() if key[0]]
        tasks = sorted([*self._search_tasks(), *audits], key=_rank)
        tasks += [Task(Step.RETURN, self.winner, True)] * winner_is_out
        return [
            task
            for task in tasks
            if task.candidate not in self.dropped and self.failures[task.candidate] < MOST_FAILURES
        ]

    def run(self, task: Task, audit: Audit) -> Iterator[Job]:
        """The driver does each job before it asks for the next, and may stop at any point."""
        if task.step is Step.RETURN:
            return
        if task.batch:
            yield from self._audit(task.candidate, task.batch, audit)
        elif task.step is Step.CHECK:
            yield from self._check(task.candidate)
        else:
            yield from self._measure(task.candidate, held_out=task.step is Step.CONFIRM)
        audit.totals.has_compared |= bool(self.standings.comparisons or audit.totals.audited)
        for candidate in self.standings.confirmed():
            if candidate in self._given or self._is_checked(candidate):
                self._crown(candidate)
                break

    def upcoming(self) -> list[Candidate]:
        """What it means to measure, as far as it can tell yet."""
        return self._untried() + [c for c in self.standings.contenders() if self._fresh(c, False)]

    def waits_for_requests(self) -> bool:
        """Whether something is left to find out that the requests at hand cannot tell."""
        return (
            bool(self._untried() or self.standings.leaders()) and self.command not in self.dropped
        )

    # Choosing a task.

    def _search_tasks(self) -> Iterator[Task]:
        """In the order of their worth. Each step needs requests that are new to its candidate."""
        standings, winner, brief = self.standings, self.winner, self._seen_briefly
        rivals = standings.rivals()

        # Make sure of the winner, and of a candidate that is about to be.
        for candidate in (winner, *standings.confirmed()):
            if candidate not in self._given and not self._is_checked(candidate) and self._requests:
                yield Task(Step.CHECK, candidate, True, may_gain_much=True)
        is_unsure = winner not in standings.comparisons or winner in self._outdated
        if winner != self.command and is_unsure and self._fresh(winner, True):
            yield Task(Step.CONFIRM, winner, self._is_in_doubt or winner not in self._outdated)
        leaders = [c for c in standings.leaders() if self._fresh(c, True)][:1]
        large = [c for c in leaders if rivals[c].leads(LARGE_LEAD, LIKELY)]
        yield from (Task(Step.CONFIRM, c, True, may_gain_much=True) for c in large)

        # Try what is unknown.
        for candidate in self._untried():
            if self._fresh(candidate, False):
                is_major = self._may_gain_much(candidate)
                yield Task(Step.TRY, candidate, candidate.is_plain, may_gain_much=is_major)

        # Settle what is close, or rests on too little.
        if winner in brief and self._fresh(winner, True):
            yield Task(Step.CONFIRM, winner, True)
        for candidate in leaders:
            is_early = candidate in self._openers and len(standings.done(candidate, True)) <= 1
            yield Task(Step.CONFIRM, candidate, is_early)
        contenders = [c for c in standings.contenders() if self._fresh(c, False)]
        yield from (Task(Step.TRY, c, c in brief) for c in contenders)
        for candidate in rivals:
            if candidate in self._outdated | brief and self._fresh(candidate, False):
                yield Task(Step.TRY, candidate, self._is_in_doubt)
        is_own_drafter = winner in self._given and winner != OFF and self.has_off
        if is_own_drafter and winner not in self.checked and self._requests:
            yield Task(Step.CHECK, winner, False)

    def _may_gain_much(self, untried: Candidate) -> bool:
        if untried == OFF:
            # The first comparison also shows whether the command's draft length is far out.
            return self._latest_on == OFF or not self.standings.comparisons
        if self._has_ngrams(untried) or not untried.is_plain:
            return False
        known = self.command if self.winner == OFF else self.winner
        if untried.source == known.source and (curve := self.standings.curve(known)):
            return curve.speed(untried.length or 0) > FAR_OUT * curve.speed(self.winner.length or 0)
        return untried in self._openers

    def _untried(self) -> list[Candidate]:
        standings = self.standings
        tried = {self.command, self.winner, *standings.comparisons, *self.dropped}
        times = {self.winner: 1.0} | {c: math.exp(g.size) for c, g in standings.rivals().items()}
        if self.winner != self.command and (found := standings.gap(self.command, self.winner)):
            times[self.command] = math.exp(found.size)
        # A drafter that has only ever crashed or written nonsense is tried at no other length.
        broken = {c.source for c, drop in self.dropped.items() if drop.lasting}
        broken -= {candidate.source for candidate in times}
        sound = {key: source for key, source in self._sources.items() if key not in broken}
        more = proposals.follow_ups(sound, standings.curve, times, self.dropped)
        room = MOST_FOLLOW_UPS - len(tried - set(self._openers))
        derived = [c for c in dict.fromkeys(more) if c not in tried and c not in self._openers]
        untried = [c for c in self._openers if c not in tried] + derived[: max(0, room)]
        # One that has failed goes to the back, though a drafter's first gets one more try before.
        return sorted(untried, key=lambda c: self.failures[c] - (c in self._openers))

    def _is_checked(self, candidate: Candidate) -> bool:
        return candidate == OFF or candidate in self.checked

    @property
    def _requests(self) -> Recent:
        if len(self.live) >= 2 * FEWEST and not self._on_stand_ins:
            return self.live
        # What was measured on real requests is not mixed with stand-ins after a restart.
        return self._stand_ins if self._on_stand_ins or not self._kinds else Recent()

    def _fresh(self, candidate: Candidate, held_out: bool) -> list[Request]:
        """Those that are new to it. Empty where they are too few for a round."""
        used = {
            key for done in self.standings.done(candidate, held_out) for key in done.conversations
        }
        half, depths = self._requests.half(held_out=held_out), self._depths.get(candidate, {})
        fresh = [
            r
            for r in half
            if r.conversation not in used
            or r.situation.context > DEEPER * depths.get(r.conversation, math.inf)
        ]
        new, whole = (sum([request.answer for request in part]) for part in (fresh, half))
        return fresh if len(fresh) >= FEWEST and new >= FRESH_SHARE * whole else []

    # Doing one.

    def _measure(self, candidate: Candidate, *, held_out: bool) -> Iterator[Job]:
        round_ = self._round = self._round_for(candidate, held_out=held_out)
        self._on_stand_ins = self._requests is not self.live
        self.standings.reading = self._requests.reading
        # The winner runs too, so that the two are compared on the same requests.
        for each in dict.fromkeys([candidate, self.winner]):
            is_due = each not in (self.command, *round_.compared) and candidate not in self.dropped
            if is_due and not (yield from self._compare(round_, each)):
                return
        if not round_.is_first_look:
            return
        # Only a leader's held-out half is looked at, so that half has played no part in choosing.
        for each in (candidate, self.winner) if candidate in self.standings.leaders() else ():
            if found := round_.unseen.pop(each, None):
                self._record(each, found)
        self._seen_briefly.add(candidate)

    def _round_for(self, candidate: Candidate, *, held_out: bool) -> Round:
        """The latest round goes on where it can, since the command has already run in it."""
        fresh, latest = self._fresh(candidate, held_out), self._round
        is_new = candidate in self._openers and candidate not in self.standings.comparisons
        # Early turns must not unseat a winner that has been measured in full.
        is_open = self.winner == self.command or self.winner in self._seen_briefly
        is_first_look = is_new and is_open and not held_out
        if latest and (is_first_look or not latest.is_first_look):
            own = latest.held_out if held_out else latest.choosing
            if own and own <= set(fresh):
                return latest
        random, both = Random(self._rounds), [fresh, self._fresh(candidate, True)]
        if is_first_look and (halves := draw_first_look(both, random)):
            return self._new_round(candidate, *halves)
        drawn = draw(fresh, random)
        return self._new_round(candidate, *(([], drawn) if held_out else (drawn, [])))

    def _audit(self, candidate: Candidate, batch: Key, audit: Audit) -> Iterator[Job]:
        self._round = None
        round_ = self._new_round(candidate, [], audit.sample(batch), is_audit=True)
        # An agent's side requests say little of its traffic as a whole.
        if counts := self.live.is_like(round_.requests) and not self._on_stand_ins:
            self.standings.reading = self.live.reading
        if comparison := (yield from self._compare(round_, candidate, counts=counts)):
            audit.settle(batch, comparison)
        for request in round_.refused:
            audit.forget(request)

    def _check(self, candidate: Candidate) -> Iterator[Job]:
        """On the deepest prompt, the longest answer, and a request with tools."""
        kept = [*self._requests.half(held_out=True), *self._requests.half(held_out=False)]
        chosen = [
            max(kept, key=lambda request: request.situation.context),
            max(kept, key=lambda request: request.answer),
            max(kept, key=lambda request: request.situation.tools),
        ]
        self._round, check = None, AnswerCheck(candidate, list(dict.fromkeys(chosen)))
        yield check
        if check.faults is None:
            self.failures[candidate] += 1
            return
        fault = self.checked[candidate] = next(iter(check.faults), None)
        if fault and candidate not in self._given:
            self.drop(candidate, fault, lasting=True)

    def _new_round(
        self,
        candidate: Candidate,
        choosing: list[Request],
        held_out: list[Request],
        *,
        is_audit: bool = False,
    ) -> Round:
        self._rounds += 1
        # After a failure the limits are wider, since the whole machine may have become slower.
        patience = PATIENCE * 2 ** self.failures[candidate]
        # A slow reader is heard out while twice the speed in decode would make up for it.
        reading = min(max(PATIENCE, 1 + self.live.decode_over_prefill / 2), SLOWEST_READER)
        # Those times are the winner's, and it may be a slow reader itself.
        reading *= self.standings.winners_reading_time()
        reading = max(reading, SLOWEST_IN_AN_AUDIT) if is_audit else reading
        writing = FIRST_LOOK_SHARE * patience if choosing and held_out else patience
        limits = Limits(self.max_tokens, writing, patience * reading / PATIENCE)
        return Round(self._rounds, self.command, self._has_ngrams, limits, choosing, held_out)

    def _compare(
        self, round_: Round, candidate: Candidate, *, counts: bool = True
    ) -> Generator[Job, None, Comparison | None]:
        comparison = yield from round_.compare(candidate)
        for request in round_.refused:
            self.live.forget(request)
        if comparison is None:
            self.failures[candidate] += 1
            self._round = None
            return None
        del self.failures[candidate]
        if counts and candidate not in self.dropped:
            self._record(candidate, comparison)
            if not round_.is_first_look:
                self._seen_briefly.discard(candidate)
            depths = self._depths.get(candidate, {})
            depths |= {r.conversation: r.situation.context for r in round_.requests}
            self._depths[candidate] = dict(list(depths.items())[-KEPT:])
            if not self._on_stand_ins:
                self._kinds |= {request.kind for request in round_.requests}
        return comparison

    def _record(self, candidate: Candidate, comparison: Comparison) -> None:
        standings = self.standings
        standings.add(candidate, comparison)
        # Those of one pause are samples of the same traffic, so none of them overrules another.
        self._new[candidate] += 1
        new = self._new[candidate]
        self.estimates.clear()
        self.has_measured = True
        is_outdated, self._is_in_doubt = candidate in self._outdated | self._seen_briefly, False
        self._outdated.discard(candidate)
        if candidate != self.winner:
            if is_outdated:
                standings.forget_what_is_contradicted(candidate, new)
            return
        # Once is enough for the same traffic, and a first look is expected to differ.
        is_news = not (self._changes.is_resting or candidate in self._seen_briefly)
        if standings.forget_what_is_contradicted(candidate, new) and is_news:
            self.live.keep_latest(2 * LATEST)
            self.start_again()
        lead = standings.shown(candidate, self.command)
        if not lead or lead.size >= 0:
            self._crown(self.command)

    def _crown(self, winner: Candidate) -> None:
        self.standings.winner, self._changes = winner, Changes()

    def _belongs(self, candidate: Candidate) -> bool:
        return proposals.belongs(candidate, self._sources, self._openers)

    def _has_ngrams(self, candidate: Candidate) -> bool:
        source = self._sources.get(candidate.source)
        return candidate.chained or bool(source and source.ngram)

    # Across a restart, or a change of sources.

    def take_over(self, old: "Planner") -> None:
        self.standings.comparisons.clear()
        self.restore(old.export(), is_restart=False)
        self.live, self._stand_ins, self.max_tokens = old.live, old._stand_ins, old.max_tokens

    def export(self) -> SearchState:
        return SearchState(
            winner=self.winner.key,
            has_measured=self.has_measured,
            comparisons=[c for own in self.standings.comparisons.values() for c in own],
            kinds=self._kinds,
            dropped={c.key: drop.reason for c, drop in self.dropped.items() if drop.lasting},
            checked={candidate.key: fault for candidate, fault in self.checked.items()},
            reading=self.standings.reading,
            on_stand_ins=self._on_stand_ins,
            estimates={candidate.key: ratio for candidate, ratio in self.estimates.items()},
        )

    def restore(self, state: SearchState, *, is_restart: bool = True) -> None:
        """A candidate whose drafter has gone is forgotten. Raises ValueError for a damaged key."""
        keys = {state.winner, *state.dropped, *state.checked, *state.estimates}
        parsed = map(Candidate.from_key, keys | {c.candidate for c in state.comparisons})
        known = {c.key: c for c in parsed if self._belongs(c)}
        self.dropped |= {
            known[k]: Drop(why, True) for k, why in state.dropped.items() if k in known
        }
        self.checked = {known[key]: fault for key, fault in state.checked.items() if key in known}
        self.estimates = {
            known[key]: ratio for key, ratio in state.estimates.items() if key in known
        }
        for comparison in state.comparisons:
            if comparison.candidate in known:
                # Conversations are numbered anew after a restart, from 1.
                earlier = [-abs(key) if is_restart else key for key in comparison.conversations]
                comparison = comparison.model_copy(update={"conversations": earlier})
                self.standings.add(known[comparison.candidate], comparison)
        self.standings.reading, self._on_stand_ins = state.reading, state.on_stand_ins
        self._kinds, self.has_measured = set(state.kinds), state.has_measured
        self._rounds = max([comparison.round for comparison in state.comparisons], default=0)
        self._crown(known.get(state.winner, self.command))
