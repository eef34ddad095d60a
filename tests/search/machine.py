"""A machine whose speeds the test knows, and which does the planner's jobs."""

from itertools import count
from random import Random

from draftgate.policy.types import Observation, Situation
from draftgate.search import OFF, Candidate, Source
from draftgate.search.audit import Audit
from draftgate.search.jobs import Pass
from draftgate.search.lengths import tokens_a_step
from draftgate.search.planner import Planner
from draftgate.search.served import Part, divide

HEAD = Source("head", 3, 16, predictable=True, takes_p_min=True, chains=True)
NGRAM = Source("grams", ngram=True)
N3, N8, GRAMS = Candidate("head", 3), Candidate("head", 8), Candidate("grams")


class Interrupted(Exception):
    pass


class Machine:
    """A head whose drafts cost 0.15 of a step each, and n-grams that find nothing."""

    def __init__(self, command=OFF, sources=(HEAD, NGRAM), others=(), chance=0.85, **settings):
        self.planner = Planner(command, sources, [c for c in (*others, OFF) if c != command])
        self.audit = Audit()
        self.chance, self.noise = chance, settings.get("noise", 0.02)
        self.factor = lambda candidate, request: 1.0 if candidate.is_plain else 0.8
        self.prefill = lambda candidate: 3000
        self.faults = lambda candidate: []
        self.before_pass = lambda job: None
        self.slowing = 1.0
        self.jobs, self.true = [], [0.0, 0.0]  # seconds served, and on the command
        self._random, self._keys = Random(settings.get("seed", 0)), count(1)

    @property
    def winner(self):
        return self.planner.winner

    @property
    def passes(self):
        return [job for job in self.jobs if isinstance(job, Pass)]

    def speed(self, candidate):
        """Over off, in decode."""
        length = candidate.length or 0
        return tokens_a_step(self.chance, length) / (1 + 0.15 * length)

    def run(self, candidate, situation, tokens, read, streams=1):
        length = candidate.length or 0
        steps = tokens / tokens_a_step(self.chance, length)
        factor = self.factor(candidate, (situation, tokens, streams))
        seconds = tokens / 60 / self.speed(candidate) / factor * self.slowing
        seconds *= self._random.lognormvariate(0, self.noise)
        drafts = round(steps * length), round(tokens - steps)
        reading = read / self.prefill(candidate) * self.slowing
        return Observation(read, 0, reading, tokens + 1, seconds, *drafts, concurrency=streams)

    def serve(self, conversations=8, turns=6, context=3000, read=500, tokens=200, **settings):
        planner, streams, growth = (
            self.planner,
            settings.get("streams", 1),
            settings.get("growth", 10),
        )
        for _ in range(conversations):
            key = next(self._keys)
            for turn in range(turns):
                situation = Situation(key, context + growth * turn, turn)
                on = settings.get("on", self.winner)
                runs = [
                    self.run(c, situation, tokens, read, streams) for c in (on, planner.command)
                ]
                served = divide("body", situation, [Part(on, on == planner.command, runs[0], 0)])
                self.audit.add(served, by_idle_work=False)
                planner.saw(served.request, on)
                for side, seen in enumerate(runs):
                    self.true[side] += seen.prefill_seconds + seen.decode_seconds

    def idle(self):
        """One idle spell, until nothing is left. Returns the tasks done."""
        done = []
        try:
            while tasks := self.planner.tasks(self.audit):
                done.append(tasks[0])
                assert len(done) < 400, "the search does not end"
                for job in self.planner.run(tasks[0], self.audit):
                    self._do(job)
        except Interrupted:
            pass
        self.planner.end_spell()
        return done

    def _do(self, job):
        self.jobs.append(job)
        if not isinstance(job, Pass):
            job.faults = self.faults(job.candidate)
            return
        self.before_pass(job)
        for group in job.groups:
            for replay in group:
                situation = replay.request.situation
                read = situation.context if replay.cold else 10
                seen = self.run(job.candidate, situation, replay.max_tokens - 1, read, len(group))
                replay.seen = _limited(seen, replay)
            if not all(replay.seen.generated for replay in group):
                return


def _limited(seen, replay):
    if replay.prefill_limit and seen.prefill_seconds > replay.prefill_limit:
        return Observation(prefill_seconds=replay.prefill_limit, finished=False)
    if replay.decode_limit and (share := replay.decode_limit / seen.decode_seconds) < 1:
        seen.generated = 1 + int(seen.generated * share)
        seen.drafted, seen.accepted = int(seen.drafted * share), int(seen.accepted * share)
        seen.decode_seconds, seen.finished = replay.decode_limit, False
    return seen
