"""The search, driven by hand on a machine whose speeds the test knows."""

import copy
import json
import math
from collections import Counter
from dataclasses import replace
from itertools import count
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.policy.types import Content, Observation, Situation
from draftgate.search import OFF, Candidate, Request, Search, Source, visit_size
from draftgate.search.evidence import Round, Run, gap
from draftgate.search.lengths import Curve, chance_from, tokens_a_step

HEAD = Source("head", 3, 16, predictable=True, takes_p_min=True, chains=True)
NGRAM = Source("grams", ngram=True)
N3, GRAMS = Candidate("head", 3), Candidate("grams")


class Rig:
    """A head whose drafts cost 0.15 of a step each, and n-grams that find nothing."""

    def __init__(self, search, chance=0.85, noise=0.02, seed=0):
        self.search, self.chance, self.noise = search, chance, noise
        self.factor = lambda candidate, situation: 1.0 if candidate.is_plain else 0.8
        self.prefill = lambda candidate: 3000
        self.requests, self.visits = {}, []
        self._random, self._keys = Random(seed), count(1)

    def run(self, candidate, situation, tokens=200, read=500):
        length = candidate.length or 0
        steps = tokens / tokens_a_step(self.chance, length)
        step = (1 + 0.15 * length) / 60 / self.factor(candidate, situation)
        seconds = steps * step * self._random.lognormvariate(0, self.noise)
        drafts = round(steps * length), round(tokens - steps)
        return Observation(read, 0, read / self.prefill(candidate), tokens + 1, seconds, *drafts)

    def serve(self, conversations=4, turns=12, context=30_000, read=500, **fields):
        for _ in range(conversations):
            key = next(self._keys)
            for turn in range(turns):
                situation = Situation(key, context + 10 * turn, turn, **fields)
                self.requests[key, turn] = situation
                on = self.search.winner
                self.search.saw((key, turn), situation, on, self.run(on, situation, read=read))

    def visit(self, visit, most=None):
        self.visits.append(visit)
        for replay in visit.replays[:most]:
            seen = self.run(visit.candidate, self.requests[replay.request], replay.max_tokens)
            if not self.search.report(visit, replay, seen):
                break

    def idle(self):
        """Returns the candidates visited."""
        before = len(self.visits)
        while visit := self.search.next_visit():
            self.visit(visit)
            assert len(self.visits) - before < 100
        return [visit.candidate for visit in self.visits[before:]]


def searched(typed=N3, sources=(HEAD, NGRAM), **options):
    rig = Rig(Search(typed, sources), **options)
    rig.serve()
    rig.idle()
    return rig


def test_the_formula_matches_figures_worked_out_by_hand():
    assert tokens_a_step(0.5, 3) == 1.875
    curve = Curve.through(3, 0.875 / 3, step_over_off=1.3)
    assert curve.speed(1) == pytest.approx(1.5 / 1.1, rel=1e-4)


@given(st.floats(0.01, 0.99), st.integers(1, 64))
def test_a_chance_is_recovered_from_any_length(chance, length):
    assert chance_from(tokens_a_step(chance, length), length) == pytest.approx(chance, abs=1e-4)


@pytest.mark.parametrize("typed", [OFF, N3, Candidate("head", 16), Candidate("head", 4, 0.85)])
@pytest.mark.parametrize("chance", [0.5, 0.75, 0.93])
def test_it_ends_near_the_best_length_from_any_command(typed, chance):
    search, truth = searched(typed, chance=chance).search, Curve(chance, 0.15)
    assert search.winner.is_plain
    assert truth.speed(search.winner.length) > 0.97 * max(map(truth.speed, range(1, 17)))
    assert set(search.routable()) == {typed, OFF, search.winner}


def test_it_goes_straight_to_the_predicted_length():
    lengths = [v.candidate.length for v in searched(sources=[HEAD], chance=0.93).visits[:3]]
    assert lengths[:2] == [3, None]
    assert abs(lengths[2] - max(range(1, 17), key=Curve(0.93, 0.15).speed)) <= 1


def test_a_head_that_loses_is_measured_at_one_other_length():
    search = searched(OFF, [HEAD], chance=0.01).search
    assert [finding.candidate for finding in search.findings()] == [OFF, Candidate("head", 1), N3]


@pytest.mark.parametrize("helps", [{"p_min": 0.5}, {"chained": True}])
def test_what_cannot_be_predicted_is_measured(helps):
    rig = Rig(Search(N3, [HEAD]))
    rig.factor = lambda candidate, _: 1.2 if candidate == replace(candidate, **helps) else 1.0
    rig.serve()
    rig.idle()
    assert rig.search.winner == replace(rig.search.winner, **helps)


def test_findings_are_in_total_time():
    rig = searched(OFF, [replace(HEAD, max_length=None)])
    decode, prefill = 200 / 60, 500 / 3000
    expected = (decode + prefill) / (decode / Curve(0.85, 0.15).speed(3) + prefill)
    [found] = [finding for finding in rig.search.findings() if finding.candidate == N3]
    assert found.over_typed == found.over_off == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("read", "source"), [(100, "head"), (20_000, "off")])
def test_a_slow_reader_wins_only_where_little_is_read(read, source):
    rig = Rig(Search(OFF, [HEAD]))
    rig.prefill = lambda candidate: 3000 if candidate == OFF else 1500
    rig.serve(read=read)
    rig.idle()
    assert rig.search.winner.source == source


def test_runs_that_drafted_nothing_are_no_win():
    rig = Rig(Search(OFF, [NGRAM]))
    rig.factor = lambda candidate, _: 1.5 if candidate == GRAMS else 1.0
    rig.prefill = lambda candidate: 6000 if candidate == GRAMS else 3000
    rig.serve()
    assert GRAMS in rig.idle()
    assert rig.search.winner == OFF
    assert all(finding.over_off <= 1.001 for finding in rig.search.findings())


def test_noise_in_runs_that_drafted_nothing_does_not_hide_a_win_in_the_others():
    def run(seconds, drafted=0):
        return Run(0, 0, 50, seconds, drafted, drafted)

    off = [run(10), run(10), run(10), run(10), run(10), run(10)]
    grams = [run(6), run(14), run(6), run(14), run(5, drafted=30), run(5, drafted=30)]
    runs = {OFF: dict(enumerate(off)), GRAMS: dict(enumerate(grams))}
    found = gap([Round(OFF, [(0, 0)] * 6, list(range(6)), runs)], GRAMS, OFF, reading=0)
    assert math.exp(found.size) == pytest.approx(50 / 60)


def test_one_hard_conversation_does_not_rule_out_the_typed_command():
    rig = Rig(Search(N3))
    hard = 1.4 * Curve(0.85, 0.15).speed(3)
    rig.factor = lambda c, situation: 1 / hard if c == N3 and situation.conversation == 1 else 1.0
    rig.serve(conversations=1)
    rig.idle()
    assert rig.search.winner == OFF
    rig.serve()
    rig.idle()
    assert rig.search.winner == N3


def test_noise_seldom_changes_the_winner():
    changed = 0
    for seed in range(20):
        rig = Rig(Search(N3, others=[Candidate("twin", 3)]), noise=0.15, seed=seed)
        rig.serve()
        rig.idle()
        changed += rig.search.winner != N3
    assert changed <= 4


def test_a_machine_that_speeds_up_midway_crowns_nobody():
    rig = Rig(Search(N3, others=[Candidate("twin", 3)]))
    rig.serve()
    rig.factor = lambda *_: 1.6 if len(rig.visits) > 1 else 1.0
    rig.idle()
    assert rig.search.winner == N3


def test_a_visit_reads_few_conversations_and_each_in_order():
    for visit in searched().visits:
        turns = [replay.request for replay in visit.replays]
        assert turns == sorted(turns)
        assert len({key for key, _ in turns}) == 1
        assert [replay.cold for replay in visit.replays] == [True] + [False] * (len(turns) - 1)
        assert visit.new_process == (visit.candidate == GRAMS or visit.candidate.chained)


def test_visits_that_are_cancelled_go_on_where_they_stopped():
    rig = Rig(Search(OFF, [HEAD]), noise=0)
    rig.serve()
    while visit := rig.search.next_visit():
        assert visit == rig.search.next_visit()
        assert visit.replays[0].cold
        rig.visit(visit, most=1)
    assert rig.search.findings() == searched(OFF, [HEAD], noise=0).search.findings()


def test_a_collapsed_candidate_is_left_after_a_request_or_two():
    rig, broken = Rig(Search(N3, others=[Candidate("broken", 3)])), Counter()

    def factor(candidate, _):
        broken[candidate.source] += 1
        return 0.05 if candidate.source == "broken" else 1.0

    rig.serve()
    rig.factor = factor
    rig.idle()
    assert 1 <= broken["broken"] <= 2


def test_a_prefill_that_runs_out_of_time_loses():
    rig = Rig(Search(OFF, [HEAD]))
    rig.serve()
    rig.visit(rig.search.next_visit())
    visit = rig.search.next_visit()
    replay = visit.replays[0]
    stalled = Observation(prefill_seconds=replay.limit_seconds, finished=False)
    assert not rig.search.report(visit, replay, stalled)
    assert set(rig.idle()) == {OFF}
    assert [f.over_off < 0.5 for f in rig.search.findings()] == [False, True]


def test_what_does_not_fit_is_not_asked_for_again_nor_anything_longer():
    rig = Rig(Search(OFF, [HEAD]), chance=0.93)
    rig.serve()
    refused = []
    while visit := rig.search.next_visit():
        if (visit.candidate.length or 0) > 5:
            refused.append(visit.candidate.length)
            rig.search.reject(visit.candidate, "does not fit")
        else:
            rig.visit(visit)
    assert refused == sorted(set(refused), reverse=True)
    assert rig.search.winner == Candidate("head", 5)
    assert set(rig.search.rejected.values()) == {"does not fit"}


def test_a_rejected_winner_gives_way_to_the_next_best():
    search = searched(OFF).search
    first = search.winner
    search.reject(first, "crashed")
    assert search.winner == search.findings()[0].candidate != first
    assert first not in search.routable()


def settled():
    rig = searched(chance=0.93)
    for _ in range(8):
        rig.serve()
        rig.idle()
    return rig


def test_it_ends_and_stays_ended_while_the_traffic_is_the_same():
    rig = settled()
    rig.serve(40)
    assert rig.idle() == rig.search.upcoming() == []


def test_a_loser_gets_a_look_in_traffic_not_yet_tried():
    rig = Rig(Search(N3, [HEAD]))
    rig.factor = lambda c, s: 0.2 if c != OFF and s.content is Content.TOOL else 1.0
    rig.serve(content=Content.TOOL)
    rig.idle()
    assert rig.search.winner == OFF
    rig.serve(24, content=Content.CODE)
    rig.idle()
    assert rig.search.winner.source == "head"


def test_it_starts_again_when_live_speeds_contradict_it():
    rig = settled()
    rig.factor = lambda candidate, _: 1.0 if candidate == OFF else 0.2
    rig.serve(3)
    rig.idle()
    assert rig.search.winner == OFF


def test_prompts_stand_in_until_there_is_traffic():
    rig = Rig(Search(OFF, [HEAD]))
    assert rig.search.next_visit() is rig.search.proven is None
    prompts = [Request(f"p{n}", Situation(-n, 2000), 500, 128) for n in range(12)]
    rig.requests = {prompt.id: prompt.situation for prompt in prompts}
    rig.search.offer_prompts(prompts)
    rig.idle()
    assert rig.search.proven.source == "head"
    rig.serve(1)
    assert {replay.request for replay in rig.search.next_visit().replays} <= rig.search.wanted()


def test_what_the_router_has_run_and_left_is_measured_last():
    rig = Rig(Search(N3, others=[Candidate("other", 3)]))
    rig.serve(1)
    situation = Situation(0, 500)
    rig.search.saw(None, situation, OFF, rig.run(OFF, situation))
    assert rig.idle()[:3] == [OFF, Candidate("other", 3), N3]


def test_a_first_round_starts_over_from_a_profile_that_the_router_has_since_found():
    other = Candidate("other", 3)
    rig = Rig(Search(N3, others=[other]))
    rig.serve()
    rig.visit(rig.search.next_visit())
    situation = Situation(0, 500)
    rig.search.saw(None, situation, other, rig.run(other, situation))
    assert rig.search.next_visit().candidate == rig.search.winner == other


def test_starting_again_measures_what_was_rejected_too():
    rig = Rig(Search(N3, [HEAD, NGRAM]))
    rig.search.reject(GRAMS, "does not fit")
    rig.serve()
    assert GRAMS not in rig.idle()
    rig.search.start_again()
    rig.search.resize(4, 64)
    assert [replay.max_tokens for replay in rig.search.next_visit().replays] == [64] * 4
    assert GRAMS in rig.idle()


@pytest.mark.parametrize(
    ("speed", "size"), [(0, (4, 48)), (1, (6, 48)), (5, (12, 125)), (60, (12, 256))]
)
def test_a_slow_machine_replays_less(speed, size):
    assert visit_size(speed) == size


def test_idle_work_waits_longer_the_more_a_return_would_cost():
    search = Search(N3)
    waits = [search.idle_wait(120, cost) for cost in (0, 2, 15)]
    assert waits[0] == 120 < waits[1] < waits[2]
    search.interrupted()
    assert search.idle_wait(120, 15) > waits[2]
    assert search.idle_wait(120, 0) == 120


@pytest.fixture(scope="module")
def found():
    return settled().search


def exported(search):
    return json.loads(json.dumps(search.export(), allow_nan=False, sort_keys=True))


def test_a_restart_goes_on_from_what_was_found(found):
    rig = Rig(Search(N3, [HEAD, NGRAM]), chance=0.93)
    rig.search.restore(exported(found))
    assert rig.search.proven == found.winner != N3
    assert rig.search.findings() == found.findings()
    rig.serve()
    assert rig.idle() == []


def test_a_winner_whose_source_has_gone_is_not_restored(found):
    search = Search(OFF, [NGRAM])
    search.restore(exported(found))
    assert search.routable() == [OFF]


JUNK = [None, "1", "a|b|c|d", [], {}, True, -1, 0, 0.5, 1e-300, 1e14, 10**400, math.nan]


@settings(max_examples=40)
@given(st.integers(0, 10**6).map(Random), st.sampled_from(JUNK))
def test_damage_is_refused_whole_or_does_no_harm(found, random, junk):
    part = damaged = copy.deepcopy(exported(found))
    while True:
        key = random.choice(list(part) if isinstance(part, dict) else range(len(part)))
        if not (isinstance(part[key], dict | list) and part[key]) or random.random() < 0.1:
            break
        part = part[key]
    part[key] = junk
    rig = Rig(Search(N3, [HEAD, NGRAM]))
    try:
        rig.search.restore(damaged)
    except ValueError:
        assert exported(rig.search) == exported(Search(N3, [HEAD, NGRAM]))
        return
    rig.serve(1)
    rig.idle()
    exported(rig.search)


def any_result(random):
    counts = [random.choice((0, 1, 5, 200, 10**6)) for _ in range(5)]
    seconds = [random.choice((0.0, 1e-6, 2.0, 1e5)) for _ in range(2)]
    seen = Observation(*counts[:2], seconds[0], counts[2], seconds[1], *counts[3:])
    return random.choice([None, seen, seen, replace(seen, finished=False)])


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_it_asks_only_for_what_can_be_done_and_ends(seed):
    random = Random(seed)
    rig = Rig(Search(random.choice([OFF, N3, GRAMS]), [HEAD, NGRAM], [Candidate("own")]))
    search = rig.search
    for step in count():
        if step < 60 and random.random() < 0.2:
            rig.serve(1, random.randint(1, 12), random.choice((100, 50_000)))
        if (visit := search.next_visit()) is None and step > 60:
            break
        assert step < 400
        if visit is None:
            continue
        assert visit.candidate not in search.rejected
        assert {replay.request for replay in visit.replays} <= search.wanted()
        if random.random() < 0.1:
            search.reject(random.choice([visit.candidate, search.winner]), "failed")
        for replay in visit.replays[: random.randint(1, 24)]:
            sound = rig.run(visit.candidate, rig.requests[replay.request])
            if not search.report(visit, replay, random.choice([sound, any_result(random)])):
                break
        assert search.winner in search.routable()
        assert len(search.routable()) <= 4
    Search(search.typed, [HEAD, NGRAM]).restore(exported(search))
