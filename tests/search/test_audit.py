"""The verdict's sums, the division of a request's time, and the budget of idle work."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.policy.types import Observation, Situation
from draftgate.search import OFF, budget
from draftgate.search.jobs import Step, Task
from draftgate.search.served import Part, divide
from draftgate.state.search import GainState
from tests.search.machine import N3, Machine


def test_requests_are_pending_until_a_sample_of_them_has_run_on_both_sides():
    machine = Machine(sources=(), others=[N3])
    machine.serve()
    machine.idle()
    totals = machine.audit.totals
    assert (totals.requests, totals.audited, machine.audit.ratio()) == (48, 0, (1, 1, 1))
    machine.serve()
    assert (totals.requests, machine.audit.pending, machine.audit.ratio()) == (48, 48, None)
    machine.idle()
    assert (totals.requests, totals.audited, totals.estimated) == (96, 8, 40)
    ratio, low, high = machine.audit.ratio()
    assert 1.2 < low < machine.true[1] / machine.true[0] < high < 1.1 * ratio


def test_requests_of_a_dropped_winner_stay_pending_and_hold_up_no_verdict():
    machine = Machine(sources=(), others=[N3])
    machine.serve()
    machine.idle()
    machine.serve(conversations=50)
    machine.planner.drop(N3, "it crashes", lasting=True)
    machine.idle()
    assert (machine.audit.pending, machine.audit.ratio()) == (300, (1, 1, 1))


def test_a_wait_counts_at_once():
    machine = Machine(sources=())
    machine.serve()
    machine.audit.add_wait(machine.true[0], by_idle_work=True)
    assert machine.audit.ratio()[0] == pytest.approx(0.5)


def test_a_re_read_is_a_wait_and_a_moved_answer_reads_its_prompt_once():
    situation, seen = Situation(1, 1000), Observation(1000, 0, 10.0, 100, 2.0)
    served = divide(None, situation, [Part(OFF, True, seen, lost=900)])
    assert (served.request.prefill_seconds, served.waited, served.is_command) == (1, 9, True)
    served = divide(None, situation, [Part(N3, True, seen, 0), Part(OFF, False, seen, 0)])
    assert (served.on, served.on_command, served.request.decode_seconds) == (OFF, 12, 2)
    assert served.waited == 10


SECONDS, TOKENS = st.floats(0, 1000), st.integers(0, 10**5)
SEEN = st.builds(Observation, TOKENS, TOKENS, SECONDS, TOKENS, SECONDS)


@given(st.lists(st.builds(Part, st.none(), st.booleans(), SEEN, TOKENS), min_size=1, max_size=4))
def test_every_second_of_a_request_is_counted_once(parts):
    served = divide(None, Situation(1, 1), parts)
    shares = served.request.prefill_seconds, served.request.decode_seconds, *served[-2:]
    whole = sum(part.seen.prefill_seconds + part.seen.decode_seconds for part in parts)
    assert min(shares) >= 0 and sum(shares) == pytest.approx(whole, abs=1e-6)


def wait_for(totals, idle_after, at_risk, **task):
    tasks = [Task(Step.TRY, OFF, True, **task)]
    return budget.next_task(tasks, totals, idle_after, at_risk, 0)[1]


def test_idle_work_waits_longer_the_more_a_return_would_cost():
    totals = GainState(busy=10_000)
    waits = [wait_for(totals, 120, at_risk) for at_risk in (0, 6, 60)]
    assert 120 == waits[0].seconds < waits[1].seconds < waits[2].seconds
    assert "about 6.0 s" in waits[1].why


def test_only_a_large_gain_is_worth_a_wait_that_the_budget_cannot_pay_for():
    young, old, longest = GainState(busy=100), GainState(busy=3000), 120 * budget.MOST_WAITS
    assert wait_for(young, 120, 30, may_gain_much=True).seconds == longest
    assert wait_for(young, 120, 30).seconds == budget.LONG_PAUSE
    assert "its budget cannot spare" in wait_for(young, 120, 30).why
    assert wait_for(old, 120, 30).seconds == longest


def test_past_its_budget_idle_work_stops_until_more_has_been_served():
    wait = wait_for(GainState(busy=1000, idle_waits=15), 1, 0)
    assert wait.seconds == budget.LONG_PAUSE and "after 500 s more of serving" in wait.why
    assert wait_for(GainState(busy=1501, idle_waits=15), 1, 0).seconds == 1


def test_past_the_budget_a_first_look_gets_one_more_try_in_a_break():
    once, twice = (GainState(busy=1000, idle_waits=15, held_up=count) for count in (1, 2))
    assert wait_for(once, 1, 0, may_gain_much=True).seconds == budget.BREAK
    assert wait_for(once, 1, 0).seconds == budget.LONG_PAUSE
    assert wait_for(twice, 1, 0, may_gain_much=True).seconds == budget.LONG_PAUSE
