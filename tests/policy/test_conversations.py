"""Conversations are recognised from what clients really send, in each API."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.api.call import read_call
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.completions import Completions
from draftgate.api.wire.messages import Messages
from draftgate.api.wire.responses import Responses
from draftgate.policy.prompts.conversations import Conversations
from draftgate.policy.prompts.prompt import Message, Prompt

SYSTEM = "You are an agent. " * 500
CHAT, MESSAGES, RESPONSES = Chat(), Messages(), Responses()
EACH_API = pytest.mark.parametrize("codec", [CHAT, MESSAGES, RESPONSES], ids=lambda c: c.name)


def history(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def body_for(codec, messages, system=SYSTEM):
    if codec is CHAT:
        return {"messages": [{"role": "system", "content": system}, *messages]}
    if codec is MESSAGES:
        return {"system": system, "messages": messages}
    return {"instructions": system, "input": messages}


@pytest.fixture
def send():
    known = Conversations()

    def send(codec, messages, system=SYSTEM, tokens=None, headers=None, body=None):
        call, prompt = read_call(codec, body or body_for(codec, messages, system), headers or {})
        match = known.recognise(prompt, call.session)
        known.record(match, tokens, 5)
        return match

    return send


@EACH_API
def test_a_follow_up_is_counted_from_the_last_exact_count(send, codec):
    first = send(codec, history("Hi"), tokens=3000)
    second = send(codec, history("Hi", "Hello", "More?"))
    assert (second.conversation, second.parent) == (first.conversation, first.thread)
    assert 3000 < second.shared < second.context < 3030


@EACH_API
def test_a_shared_system_prompt_makes_no_follow_up(send, codec):
    first, other = send(codec, history("Hi")), send(codec, history("Bye"))
    assert other.conversation != first.conversation
    assert (other.shared, other.head) == (0, first.head)


@EACH_API
def test_a_varying_system_prompt_keeps_the_conversation_but_not_the_cache(send, codec):
    first = send(codec, history("Hi"), "It is noon. " + SYSTEM)
    second = send(codec, history("Hi", "Hello", "More? [notes]"), "It is one. " + SYSTEM)
    third = send(codec, history("Hi", "Hello", "More?", "Yes", "Go"), "It is two. " + SYSTEM)
    assert first.conversation == second.conversation == third.conversation
    assert second.shared == third.shared == 0


THOUGHT = {"type": "thinking", "thinking": "Hm", "signature": ""}
HELLO = {"role": "assistant", "content": "Hello"}


@pytest.mark.parametrize(
    ("codec", "reply"),
    [
        (CHAT, [HELLO | {"reasoning_content": "Hm"}]),
        (CHAT, [HELLO | {"content": "<think>Hm</think>\n\nHello"}]),
        (CHAT, [HELLO | {"content": [{"type": "text", "text": "Hello", "cache_control": {}}]}]),
        (MESSAGES, [HELLO | {"content": [THOUGHT, {"type": "text", "text": "Hello"}]}]),
        (RESPONSES, [{"type": "reasoning", "content": [{"text": "Hm"}]}, HELLO]),
    ],
)
def test_dropped_reasoning_and_the_form_of_content_do_not_matter(send, codec, reply):
    first = send(codec, [*history("Hi"), *reply, *history("More?")], tokens=3000)
    second = send(codec, history("Hi", "Hello", "More?", "Yes", "Go"))
    assert second.thread == first.thread
    assert second.shared > 3000


def test_claude_codes_billing_block_is_ignored(send):
    def system(stamp):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}
        return [billing, {"type": "text", "text": SYSTEM}]

    first = send(MESSAGES, history("Hi"), system("1a"))
    assert send(MESSAGES, history("Hi", "Hello", "Go"), system("2b")).thread == first.thread


def test_a_rewritten_tail_keeps_the_conversation_and_the_cache_before_it(send):
    files = "code " * 4000
    first = send(CHAT, history("Hi", "Hello", files + "1", "Ok", "Fix it"), tokens=7000)
    second = send(CHAT, history("Hi", "Hello", "Fix it", "Done", files + "2", "Ok", "Thanks"))
    assert (second.conversation, second.parent) == (first.conversation, first.thread)
    assert 1500 < second.shared < 3000


def test_a_side_call_leaves_the_chat_whole(send):
    chat, session = history("Hi", "Hello", "Go"), {"x-openwebui-chat-id": "7"}
    first = send(CHAT, chat, tokens=3000, headers=session)
    title = send(CHAT, history("### Task: name this chat. Hi Hello"), "", headers=session)
    assert title.conversation != first.conversation
    following = send(CHAT, [*chat, *history("", "Done", "Next")[1:]], headers=session)
    assert following.thread == first.thread
    assert following.shared > 3000


def test_two_chats_that_open_alike_part_ways(send):
    send(CHAT, history("Hi"))
    ours = send(CHAT, history("Hi", "Hello", "Tell me of cats. " * 9))
    theirs = send(CHAT, history("Hi", "Hey", "Tell me of dogs. " * 9))
    assert theirs.thread != ours.thread


@pytest.mark.parametrize("header", ["x-claude-code-session-id", "session_id", "x-session-affinity"])
def test_a_session_header_is_a_hint(send, header):
    first = send(CHAT, history("Hi"), headers={header: "a"})
    assert send(CHAT, history("Hi"), headers={header: "b"}).conversation != first.conversation
    compacted = send(CHAT, history("Summary", "Ok", "Go on"), headers={header: "a"})
    assert (compacted.conversation, compacted.shared) == (first.conversation, 0)


def test_a_raw_prompt_that_grows(send):
    first = send(Completions(), None, body={"prompt": SYSTEM}, tokens=2000)
    second = send(Completions(), None, body={"prompt": SYSTEM + "More."})
    assert second.thread == first.thread
    assert 1800 < second.shared <= 2000


def test_the_oldest_are_forgotten():
    known = Conversations(capacity=3)
    prompts = [Prompt(messages=[Message("user", str(number))]) for number in range(5)]
    for prompt in prompts:
        known.record(known.recognise(prompt), 10, 1)
    assert [known.recognise(p).parent is not None for p in prompts] == [False] * 2 + [True] * 3


def test_estimates_learn_how_long_a_token_is():
    known = Conversations()
    for number in range(4):
        assert not known.is_calibrated
        known.record(known.recognise(Prompt(f"{number}" * 3000, [Message("user", "a")])), 1500, 1)
    assert known.is_calibrated
    assert known.recognise(Prompt("x" * 20_000)).context == pytest.approx(10_000, rel=0.1)


MESSAGE = st.builds(
    Message, st.sampled_from(["user", "assistant"]), st.sampled_from(["", "a", "é" * 99])
)
PROMPT = st.builds(Prompt, st.sampled_from(["", SYSTEM]), st.lists(MESSAGE), st.integers(0, 1))


@given(st.lists(st.tuples(PROMPT, st.sampled_from([None, "a"]), st.integers(0, 9999))))
def test_a_match_never_shares_more_than_the_prompt_holds(turns):
    known = Conversations(capacity=4)
    for prompt, session, tokens in turns:
        match = known.recognise(prompt, session)
        assert 0 <= match.shared <= match.context
        known.record(match, tokens or None, 50)
        assert len(known) <= 4
