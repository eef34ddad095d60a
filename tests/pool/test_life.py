import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.pool.backends.life import LONGEST_REST, TRANSITIONS, Event, Life, State

NEW = Life(State.STOPPED)


def lived(*events, life=NEW, now=0.0, answers=0):
    for event in events:
        life = life.after(event, now, "a cause", answers)
    return life


@given(st.lists(st.tuples(st.integers(0, 9), st.floats(0, 100), st.integers(0, 4)), max_size=200))
def test_whatever_happens_a_backend_may_load_again_within_half_an_hour(steps):
    life, now = Life(State.STOPPED), 0.0
    for choice, seconds, answers in steps:
        possible = [e for e in TRANSITIONS[life.state] if e is not Event.CRASH_LOOP]
        now += seconds
        life = life.after(possible[choice % len(possible)], now, "a cause", answers)
        assert life.not_before <= now + LONGEST_REST
        assert life.state is not State.FAILED or life.error


def test_each_failed_load_rests_twice_as_long_until_one_succeeds():
    life, rests = Life(State.STOPPED), []
    for _ in range(3):
        life = lived(Event.LOAD, Event.FAILED, life=life)
        rests.append(life.not_before)
        life = lived(Event.RESTED, life=life)
        assert life.is_in_doubt
    assert rests == [10, 20, 40]
    life = lived(Event.LOAD, Event.LOADED, life=life)
    assert (life.error, life.last_error, life.is_in_doubt) == (None, "a cause", False)
    assert lived(Event.STOP, Event.STOPPED, Event.LOAD, Event.FAILED, life=life).not_before == 10


@pytest.mark.parametrize(("answers", "state"), [(0, State.FAILED), (3, State.STOPPED)])
def test_deaths_are_a_crash_loop_only_with_no_answers_between(answers, state):
    assert lived(*[Event.LOAD, Event.LOADED, Event.DIED] * 5, answers=answers).state is state


def test_an_impossible_event_is_refused():
    with pytest.raises(KeyError):
        lived(Event.LOADED)
