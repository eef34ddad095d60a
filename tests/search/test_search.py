"""The planner, driven by hand on a machine whose speeds the test knows."""

import json
from dataclasses import replace
from itertools import count
from random import Random
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.policy.types import Situation
from draftgate.search import OFF, Candidate
from draftgate.search.jobs import Step
from draftgate.search.lengths import Curve, chance_from, tokens_a_step
from draftgate.search.requests import Request
from draftgate.state.search import SearchState
from tests.search.machine import GRAMS, HEAD, N3, N8, NGRAM, Interrupted, Machine

STAND_INS = [Request("stand-in", Situation(-key, 2000), 200, 100) for key in range(1, 25)]


def searched(*args, **settings):
    machine = Machine(*args, **settings)
    machine.serve()
    machine.idle()
    return machine


def interrupt_at(last):
    number = count(1)

    def before_pass(_):
        if next(number) == last:
            raise Interrupted

    return before_pass


def best_speed(machine):
    return max(machine.speed(Candidate("head", length)) for length in range(17))


def test_the_formula_matches_figures_worked_out_by_hand():
    assert tokens_a_step(0.5, 3) == 1.875
    curve = Curve.through(3, 0.875 / 3, step_over_off=1.3)
    assert curve.speed(1) == pytest.approx(1.5 / 1.1, rel=1e-4)


@given(st.floats(0.01, 0.99), st.integers(1, 64))
def test_a_chance_is_recovered_from_any_length(chance, length):
    assert chance_from(tokens_a_step(chance, length), length) == pytest.approx(chance, abs=1e-4)


@pytest.mark.parametrize("chance", [0.3, 0.7, 0.9])
@pytest.mark.parametrize("typed", [OFF, Candidate("head", 1), Candidate("head", 16)], ids=str)
def test_it_ends_near_the_best_length_from_any_command(typed, chance):
    machine = searched(typed, chance=chance)
    assert machine.speed(machine.winner) > 0.95 * best_speed(machine)


@pytest.mark.parametrize("helps", ["p_min", "chained"])
def test_what_cannot_be_predicted_is_measured(helps):
    machine = Machine()
    machine.factor = lambda c, _: 1.3 if getattr(c, helps) else 1.0 if c.is_plain else 0.8
    machine.serve()
    machine.idle()
    assert getattr(machine.winner, helps)


@pytest.mark.parametrize(("read", "source"), [(20, "head"), (3000, "off")])
def test_a_slow_reader_wins_only_where_little_is_read(read, source):
    machine = Machine()
    machine.prefill = lambda candidate: 1200 if candidate.source == "head" else 3000
    machine.serve(read=read, tokens=50)
    machine.idle()
    assert machine.winner.source == source


def test_runs_that_drafted_nothing_are_no_win():
    machine = Machine(sources=[NGRAM])
    machine.factor = lambda candidate, _: 1.5 if candidate == GRAMS else 1.0
    machine.serve()
    machine.idle()
    assert machine.winner == OFF


def test_the_command_runs_before_and_after_each_candidate_on_the_same_requests():
    machine = searched(sources=[NGRAM])
    assert [job.candidate for job in machine.passes[:4]] == [OFF, GRAMS, GRAMS, OFF]
    assert len({tuple(replay.request for replay in job.replays) for job in machine.passes[:4]}) == 1
    assert [job.new_process for job in machine.passes[:4]] == [False, True, True, False]


def test_a_drafter_that_was_found_is_tried_before_off_and_the_users_ngrams():
    machine = Machine(Candidate("head", 1), others=[GRAMS])
    assert machine.planner.upcoming()[:3] == [N3, OFF, GRAMS]


def test_nothing_is_compared_with_a_run_from_an_earlier_spell():
    machine = Machine(sources=[NGRAM])
    machine.before_pass = interrupt_at(4)
    machine.serve()
    machine.idle()
    assert not machine.planner.has_measured and not machine.planner.dropped
    machine.idle()
    assert [job.candidate for job in machine.passes[4:8]] == [OFF, GRAMS, GRAMS, OFF]


def test_a_leader_is_confirmed_on_requests_that_did_not_choose_it():
    machine = Machine(sources=(), others=[N3])
    machine.serve()
    lucky = {id(request.situation) for request in machine.planner.live.half(held_out=False)}
    machine.factor = lambda c, run: 1.0 if c == OFF or id(run[0]) in lucky else 0.4
    steps = [task.step for task in machine.idle()]
    assert Step.CONFIRM in steps and machine.winner == OFF


def deep_session(machine, turns=40):
    """One agent's conversation, from 10,000 to 49,000 tokens."""
    machine.serve(1, turns, context=10_000, growth=1000)


def test_on_deep_traffic_a_clear_winner_is_found_in_four_short_passes():
    machine = Machine(sources=(), others=[N3])
    deep_session(machine)
    machine.before_pass = interrupt_at(5)
    machine.idle()
    assert machine.winner == N3
    replays = [replay for job in machine.passes[:4] for replay in job.replays]
    assert sum(replay.cold for replay in replays) == 4
    assert max(replay.request.situation.context for replay in replays) <= 16_000


def test_a_first_look_spends_little_time_on_a_command_that_has_collapsed():
    machine = Machine(N8, sources=(), others=[N3])
    machine.factor = lambda candidate, _: 0.05 if candidate == N8 else 1.0
    machine.serve(1, 30, context=10_000, growth=1000, on=OFF)
    machine.before_pass = interrupt_at(5)
    machine.idle()
    runs = [replay.seen for job in machine.passes[:4] for replay in job.replays]
    assert max(seen.decode_seconds for seen in runs) < 1.5 * 200 / 60
    assert machine.winner != N8


def test_off_stays_worth_an_early_try_while_it_serves_in_the_winners_place():
    machine = Machine(N8, sources=(), others=[N3])
    machine.serve()
    machine.before_pass = interrupt_at(5)
    machine.idle()
    for on, is_major in ((machine.winner, False), (OFF, True)):
        machine.serve(1, 1, on=on)
        tasks = machine.planner.tasks(machine.audit)
        [task] = [task for task in tasks if (task.step, task.candidate) == (Step.TRY, OFF)]
        assert task.may_gain_much == is_major


def test_a_first_look_crowns_nothing_that_leads_on_one_half_alone():
    for lucky_half in (False, True):
        machine = Machine(sources=(), others=[N3])
        deep_session(machine)
        lucky = {id(r.situation) for r in machine.planner.live.half(held_out=lucky_half)}
        machine.factor = lambda c, run, lucky=lucky: 1 if c == OFF or id(run[0]) in lucky else 0.4
        machine.before_pass = interrupt_at(5)
        machine.idle()
        assert machine.planner.has_measured and machine.winner == OFF


@pytest.mark.parametrize(("early", "late", "winner"), [(1, 0.2, OFF), (0.3, 1, N3)])
def test_full_rounds_correct_a_first_look_that_early_turns_misled(early, late, winner):
    machine = Machine(sources=(), others=[N3])
    machine.factor = lambda c, run: 1 if c == OFF else early if run[0].context < 18_000 else late
    for _ in range(2):
        deep_session(machine)
        machine.idle()
    assert machine.winner == winner


def test_early_turns_do_not_unseat_a_winner_that_was_measured_in_full():
    machine = Machine(sources=(), others=[N3, N8])
    machine.factor = lambda c, run: 1 if c != N8 else 2 if run[0].context < 18_000 else 0.4
    for _ in range(2):
        deep_session(machine)
        machine.idle()
    machine.planner.start_again()
    winners = set()
    machine.before_pass = lambda _: winners.add(machine.winner)
    machine.idle()
    assert winners == {N3}


def test_audits_that_disagree_begin_the_search_anew_only_once():
    """The command is far slower in every other conversation."""
    machine = Machine(sources=(), others=[N3, N8])
    deep_session(machine)
    machine.idle()
    machine.factor = lambda c, run: 0.2 if c == OFF and run[0].conversation % 2 else 1.0
    for _ in range(4):
        deep_session(machine, turns=12)
    loser = N3 if machine.winner == N8 else N8
    machine.planner.start_again = Mock(wraps=machine.planner.start_again)
    assert Step.AUDIT in [task.step for task in machine.idle()]
    assert machine.planner.start_again.call_count == 1
    assert loser in machine.planner.standings.comparisons


def test_the_last_small_audit_of_a_pause_does_not_overrule_the_others():
    machine = Machine(sources=(), others=[N3])
    deep_session(machine)
    machine.idle()
    for turns in (5, 16, 16, 16):
        deep_session(machine, turns)
    machine.factor = lambda c, run: 0.3 if c == N3 and run[0].conversation == 2 else 1.0
    assert [task.step for task in machine.idle()].count(Step.AUDIT) == 4
    assert machine.winner == N3


def test_a_lucky_confirmation_does_not_crown_what_is_behind_on_all_requests():
    machine = Machine(sources=(), others=[N3])
    machine.factor = lambda c, run: 1.0 if c == OFF else 0.2
    machine.serve()
    machine.idle()
    [tried] = machine.planner.standings.comparisons[N3]
    own = tried.own.model_copy(update={"paces": [pace * 0.7 for pace in tried.command.paces]})
    machine.planner.standings.add(N3, tried.model_copy(update={"held_out": True, "own": own}))
    assert machine.planner.standings.shown(N3, OFF).size < -0.2
    assert not machine.planner.standings.confirmed()


def test_one_easy_conversation_does_not_crown_a_much_longer_draft():
    longest = Candidate("head", 16)
    for conversations, winner in ((1, N3), (8, longest)):
        machine = Machine(N3, (), [longest])
        machine.speed = lambda c: {OFF: 0.5, N3: 1.0, longest: 1.4}[c]
        machine.serve(conversations, turns=48 // conversations, read=10)
        machine.idle()
        assert machine.winner == winner


@pytest.mark.parametrize(("chance", "is_far_out"), [(0.9, False), (0.75, True), (0.6, True)])
def test_another_length_may_gain_much_only_where_it_is_predicted_to(chance, is_far_out):
    """At the lowest chance `off` wins first, so the winner has no curve to predict from."""
    machine = Machine(Candidate("head", 16), [HEAD], chance=chance)
    machine.serve()
    first, second = [task for task in machine.idle() if task.step is Step.TRY][:2]
    assert (first.candidate, first.may_gain_much) == (OFF, True)
    assert (second.candidate.source, second.may_gain_much) == ("head", is_far_out)


def test_short_answers_cannot_stand_for_a_long_one_that_was_thrown_away():
    machine, stalls = Machine(sources=(), others=[N3]), count()
    machine.factor = lambda c, run: 0.5 if c == N3 and run[1] > 1000 and next(stalls) % 2 else 1.0
    machine.serve(conversations=6, turns=1, tokens=20)
    machine.idle()
    machine.serve(conversations=2, turns=1, tokens=20)
    machine.serve(conversations=1, turns=1, tokens=2000)
    machine.idle()
    assert (machine.winner, machine.audit.pending) == (N3, 3)


def test_an_audit_of_an_agents_side_requests_does_not_unseat_the_winner():
    machine = Machine(sources=(), others=[N3])
    machine.factor = lambda c, run: 0.2 if c == N3 and run[0].context < 1000 else 1.0
    deep_session(machine)
    machine.idle()
    machine.serve(conversations=4, turns=1, context=450, tokens=20)
    assert [task.step for task in machine.idle()][:1] == [Step.AUDIT]
    assert machine.winner == N3 and not machine.audit.pending


def test_an_audit_of_what_served_after_a_collapse_can_make_it_the_winner():
    machine = searched(N3, ())
    machine.factor = lambda candidate, _: 0.1 if candidate == N3 else 1.0
    machine.serve(conversations=1, on=OFF)
    assert machine.idle()[0].step is Step.AUDIT and machine.winner == OFF


def test_more_turns_of_one_conversation_do_not_narrow_the_interval_as_more_conversations_do():
    errors = []
    for conversations, turns in ((1, 48), (48, 1)):
        machine = Machine(sources=(), others=[N3])
        machine.serve(conversations, turns)
        machine.idle()
        errors.append(machine.planner.standings.shown(N3, OFF).error)
    assert errors[0] > 2 * errors[1]


def test_noise_seldom_changes_the_winner():
    changed = 0
    for seed in range(20):
        machine = Machine(N3, (), [N8], noise=0.15, seed=seed)
        machine.speed = lambda candidate: 1.0 if candidate.length else 0.5
        machine.serve()
        machine.idle()
        changed += machine.winner != N3
    assert changed <= 3


@pytest.mark.parametrize("slow_passes", [{1}, {1, 2}, {4}, {1, 4}, {1, 2, 3}], ids=str)
def test_a_slow_spell_is_thrown_away_or_cancels_out(slow_passes):
    machine, number = Machine(sources=(), others=[N3], chance=0.45), count(1)
    machine.before_pass = lambda _: setattr(machine, "slowing", 1 + (next(number) in slow_passes))
    machine.serve()
    machine.idle()
    machine.serve()
    machine.idle()
    true = machine.true[1] / machine.true[0]
    assert machine.winner == N3 and machine.audit.ratio()[0] == pytest.approx(true, rel=0.03)


def test_one_stall_does_not_cost_the_best_drafter_its_win():
    machine, stalls = Machine(sources=(), others=[N3]), iter([0.1])
    machine.factor = lambda candidate, _: next(stalls, 1.0) if candidate == N3 else 1.0
    machine.serve(conversations=6, turns=1)
    machine.idle()
    assert machine.winner == N3


def test_four_streams_are_replayed_as_four():
    machine = Machine(N3, ())
    machine.factor = lambda c, run: 1 / 1.5 / machine.speed(c) if c.length and run[2] > 1 else 1.0
    machine.serve(streams=4)
    machine.idle()
    assert machine.winner == OFF
    assert {len(group) for job in machine.passes for group in job.groups} == {4}


def test_the_winner_is_the_best_on_whole_answers():
    """The longer draft leads on the thinking, and loses more than that on what follows."""
    machine = Machine(sources=(), others=[N3, N8])
    machine.factor = lambda c, run: (1.5 if run[1] <= 1000 else 0.7) if c == N8 else 1.0
    machine.serve(tokens=1500)
    machine.idle()
    assert machine.winner == N3


def test_a_drafter_with_wrong_answers_is_dropped_and_the_users_own_is_named():
    machine = Machine(N8, [HEAD], chance=0.5)
    machine.faults = lambda candidate: ["it writes nonsense"]
    machine.serve()
    machine.idle()
    planner = machine.planner
    assert machine.winner in (N8, OFF) and N8 not in planner.dropped
    assert {(d.reason, d.lasting) for d in planner.dropped.values()} == {
        ("it writes nonsense", True)
    }

    machine = Machine(N3, ())
    machine.faults = lambda candidate: ["it writes nonsense"]
    machine.serve()
    machine.idle()
    assert (machine.winner, machine.planner.checked) == (N3, {N3: "it writes nonsense"})


def test_when_the_traffic_shifts_the_winner_gives_way_and_the_verdict_follows():
    machine = searched(N8, chance=0.3)
    assert machine.speed(machine.winner) > 1.5 * machine.speed(N8)
    machine.serve()
    machine.idle()
    machine.chance = 0.9
    for _ in range(3):
        machine.serve(conversations=4)
        machine.idle()
    assert machine.speed(machine.winner) >= 0.99 * machine.speed(N8)
    ratio, low, high = machine.audit.ratio()
    assert low < machine.true[1] / machine.true[0] < high < 1.1 * ratio


def test_a_slow_reader_gives_way_when_the_traffic_turns_to_reading():
    machine = Machine(sources=(), others=[N3])
    machine.prefill = lambda candidate: 1500 if candidate == N3 else 3000
    machine.serve(read=100, tokens=400)
    machine.idle()
    assert machine.winner == N3
    machine.serve(conversations=44, read=3000, tokens=30)
    machine.idle()
    assert machine.winner == OFF


def test_a_slow_reader_that_has_won_is_heard_out_in_later_rounds():
    """Once it serves, reading is a larger share of the time, which shortens the limit."""
    machine = Machine(sources=(), others=[N3])
    machine.prefill = lambda candidate: 700 if candidate == N3 else 3000
    machine.serve(1, 30, context=10_000, growth=1000, read=800)
    machine.before_pass = interrupt_at(5)
    machine.idle()
    assert machine.winner == N3
    machine.serve(3, 30, context=10_000, growth=1000, read=800)
    machine.idle()
    cut = [r for job in machine.passes for r in job.replays if r.seen and not r.seen.generated]
    assert machine.winner == N3 and not cut


def test_a_collapsed_candidate_gets_little_time_and_loses():
    machine = Machine(sources=(), others=[N3, N8])
    machine.factor = lambda candidate, _: 0.01 if candidate == N3 else 1.0
    machine.prefill = lambda candidate: 3 if candidate == N8 else 3000
    machine.serve()
    machine.idle()
    runs = [replay.seen for job in machine.passes for replay in job.replays if replay.seen]
    assert max(seen.prefill_seconds + seen.decode_seconds for seen in runs) < 12
    assert machine.winner == OFF and machine.planner.standings.comparisons.keys() == {N3, N8}


def test_a_deep_round_reads_one_conversation_once_and_in_order():
    machine = Machine(sources=[NGRAM])
    machine.serve(conversations=4, turns=12, context=30_000)
    machine.idle()
    replays = machine.passes[0].replays
    turns = [replay.request.situation.turn for replay in replays]
    assert turns == sorted(turns) and sum(replay.cold for replay in replays) == 1 < len(replays)


def test_what_does_not_fit_is_not_asked_for_again_nor_anything_longer():
    machine = Machine(chance=0.95)
    machine.planner.drop(Candidate("head", 6), "it does not fit")
    machine.serve()
    machine.idle()
    assert max(job.candidate.length or 0 for job in machine.jobs) == machine.winner.length == 5


def test_a_dropped_winner_gives_way_to_the_command_and_only_what_may_pass_is_tried_again():
    planner = searched().planner
    winner = planner.winner
    planner.drop(winner, "it does not fit")
    planner.drop(GRAMS, "it crashes", lasting=True)
    assert planner.winner == OFF
    planner.start_again()
    assert planner.dropped.keys() == {GRAMS}


def test_it_ends_and_only_audits_while_the_traffic_is_the_same():
    machine = searched()
    for _ in range(6):
        machine.serve()
        machine.idle()
    machine.serve()
    assert {task.step for task in machine.idle()} == {Step.AUDIT}
    assert machine.audit.pending == 0


def test_stand_ins_are_replayed_until_there_is_traffic():
    machine = Machine()
    assert not machine.idle() and machine.planner.waits_for_requests()
    machine.planner.offer_stand_ins(STAND_INS)
    machine.idle()
    assert machine.winner.source == "head" and machine.audit.ratio() is None
    before = len(machine.passes)
    machine.serve()
    machine.idle()
    assert {r.request.body for job in machine.passes[before:] for r in job.replays} == {"body"}


@pytest.fixture(scope="module")
def stored():
    return searched().planner.export().model_dump(mode="json")


def test_a_restart_goes_on_from_what_was_found(stored):
    planner = Machine().planner
    planner.restore(SearchState.model_validate(json.loads(json.dumps(stored))))
    assert planner.winner == searched().winner != OFF
    assert planner.upcoming() == []


def test_tune_measures_on_stand_ins_after_a_restart_with_no_traffic(stored):
    machine = Machine()
    machine.planner.restore(SearchState.model_validate(stored))
    machine.planner.offer_stand_ins(STAND_INS)
    assert not machine.idle()
    machine.planner.allow_stand_ins()
    assert machine.idle() and machine.planner.standings.shown(machine.winner, OFF).size < 0


def test_a_winner_whose_source_has_gone_is_not_restored(stored):
    planner = Machine(sources=[NGRAM]).planner
    planner.restore(SearchState.model_validate(stored))
    assert planner.winner == OFF and planner.standings.comparisons.keys() == {GRAMS}


JUNK = st.sampled_from([None, -1, 0, 1e300, "x", "head|99|0.0|0", [], {}, [[]], True])


@settings(max_examples=40)
@given(st.integers(), JUNK)
def test_damage_is_refused_whole_or_does_no_harm(stored, seed, junk):
    random, data = Random(seed), json.loads(json.dumps(stored))
    parent, key = data, random.choice(list(data))
    while isinstance(child := parent[key], dict | list) and child and random.random() < 0.8:
        parent, key = (
            child,
            random.choice(list(child if isinstance(child, dict) else range(len(child)))),
        )
    parent[key] = junk
    machine = Machine()
    try:
        machine.planner.restore(SearchState.model_validate(data))
    except ValueError:
        assert not machine.planner.has_measured
        return
    machine.serve(conversations=2)
    machine.idle()
    assert machine.winner not in machine.planner.dropped


@settings(max_examples=15)
@given(st.integers())
def test_whatever_happens_it_ends_and_never_keeps_a_winner_that_is_behind(seed):
    random = Random(seed)
    typed = random.choice([OFF, N3, replace(N8, p_min=0.5)])
    machine = Machine(typed, chance=random.random(), noise=random.choice([0, 0.1, 0.5]), seed=seed)

    def disturb(job):
        assert job.candidate not in machine.planner.dropped
        machine.slowing = random.choice([1, 1, 1, 1, 3])
        if random.random() < 0.05:
            raise Interrupted

    machine.before_pass = disturb
    for _ in range(4):
        size = random.randint(0, 5), random.randint(1, 16), random.choice([500, 50_000])
        shape = {"streams": random.choice([1, 1, 3]), "growth": random.choice([10, 5000])}
        machine.serve(*size, tokens=random.choice([3, 200]), **shape)
        machine.idle()
        machine.chance = random.random()
        lead = machine.planner.standings.shown(machine.winner, typed)
        assert machine.winner == typed or lead.size < 0
