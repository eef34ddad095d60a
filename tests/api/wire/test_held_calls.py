"""Tool calls are held until the answer is whole, and then reach the client as they were."""

from hypothesis import given
from hypothesis import strategies as st

from draftgate.api.wire import sse
from draftgate.api.wire.answer import Partial
from draftgate.api.wire.chat import ChatAnswer

HOLD = 10


def frame(finish=None, **delta):
    return sse.data_frame({"choices": [{"delta": delta, "finish_reason": finish}]})


TEXT, THOUGHT, FINISH = frame(content="a"), frame(reasoning_content="r"), frame("tool_calls")
CALL = frame(tool_calls=[{"index": 0, "function": {"arguments": "1"}}])


def holding():
    answer = ChatAnswer(streamed=True)
    answer.hold_seconds = HOLD
    return answer


@given(
    st.lists(st.tuples(st.sampled_from([TEXT, THOUGHT, CALL]), st.integers(0, HOLD)), min_size=1),
    st.sampled_from([[FINISH], [FINISH, sse.DONE], [sse.DONE]]),
)
def test_holding_changes_no_byte(timed, ending):
    answer, output = holding(), b""
    for each, seconds in timed:
        answer.meter.now += seconds
        output += answer.take(each)
    output += b"".join(map(answer.take, ending))
    assert output == b"".join([*(each for each, _ in timed), *ending])


def test_a_held_call_counts_as_progress_and_can_be_dropped():
    answer = holding()
    assert list(map(answer.take, [THOUGHT, TEXT, CALL, TEXT])) == [THOUGHT, TEXT, b"", b""]
    assert answer.meter.frames == 4 and answer.partial() is None
    answer.drop_held_calls()
    assert answer.partial() == Partial("a", "r")


def test_a_long_call_is_let_go_and_cannot_be_dropped():
    answer = holding()
    answer.take(CALL)
    answer.meter.now += HOLD + 1
    assert [answer.take(CALL), answer.take(CALL)] == [2 * CALL, CALL]
    answer.drop_held_calls()
    assert answer.begun and answer.partial() is None
