"""System messages are mended for a strict template, and the billing block is dropped."""

import copy

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.api.call import read_call
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.messages import Messages
from draftgate.api.wire.responses import Responses
from draftgate.api.wire.system_messages import may_be_refused, mended
from draftgate.engine.client.system_roles import Refused
from draftgate.engine.dialects import B10470

CHAT, MESSAGES, RESPONSES = CODECS = Chat(), Messages(), Responses()
EACH_API = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.name)
STRICT = Refused(several=True, later=True)
BILLING = "x-anthropic-billing-header: cc_version=2.1.358.a1f; cc_entrypoint=cli;"


def item(codec, kind, text):
    if kind == "call":
        function = {"name": text, "arguments": "{}"}
        use = {"type": "tool_use", "id": "c", "name": text, "input": {}}
        return {
            CHAT: {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
            MESSAGES: {"role": "assistant", "content": [use]},
            RESPONSES: {"type": "function_call", "call_id": "c", **function},
        }[codec]
    if kind == "result":
        block = {"type": "tool_result", "tool_use_id": "c", "content": text}
        return {
            CHAT: {"role": "tool", "tool_call_id": "c", "content": text},
            MESSAGES: {"role": "user", "content": [block]},
            RESPONSES: {"type": "function_call_output", "call_id": "c", "output": text},
        }[codec]
    return {"role": kind, "content": text}


def request(codec, kinds, system="S"):
    items = [item(codec, kind, f"{kind}{place}") for place, kind in enumerate(kinds)]
    if codec is CHAT:
        return {"messages": [item(codec, "system", system), *items]}
    return {codec.system_field: system, codec.history_field: items}


def prompt_of(codec, body, refused=STRICT):
    """The roles and texts that llama-server's template gets."""
    before = copy.deepcopy(body)
    sent = mended(codec, body, refused) if may_be_refused(codec, body) else body
    assert body == before
    call = read_call(codec, dict(sent), {})[0].form_for(B10470, toggled=True)
    return [
        (message["role"], text_in(message.get("content") or ""))
        for message in orjson.loads(call.encoded)["messages"]
    ]


def text_in(content):
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


@EACH_API
def test_leading_ones_merge_and_a_later_one_is_user_text_where_it_stood(codec):
    kinds = ["developer", "user", "assistant", "system", "user", "call", "system", "result"]
    assert prompt_of(codec, request(codec, kinds)) == [
        ("system", "S\n\ndeveloper0"),
        ("user", "user1"),
        ("assistant", "assistant2"),
        ("user", "system3\n\nuser4"),
        ("assistant", ""),
        ("tool", "result7"),
        ("user", "system6"),
    ]


def test_calls_made_together_stay_with_their_results():
    body = request(RESPONSES, ["user", "call", "developer", "call", "result", "result"])
    roles = [role for role, _ in prompt_of(RESPONSES, body)]
    assert roles == ["system", "user", "assistant", "tool", "tool", "user"]


@pytest.mark.parametrize(
    ("refused", "roles"),
    [
        (Refused(), "system developer user developer"),
        (Refused(developer=True), "system system user system"),
        (Refused(several=True), "system user developer"),
        (Refused(later=True), "system developer user"),
    ],
)
def test_only_what_is_refused_is_mended(refused, roles):
    body = request(CHAT, ["developer", "user", "developer"])
    assert [role for role, _ in prompt_of(CHAT, body, refused)] == roles.split()


EXTRA = st.lists(st.sampled_from(["system", "developer"]), max_size=2)
TURNS = st.one_of(
    st.builds(lambda a, b: ["assistant", *a, "user", *b], EXTRA, EXTRA),
    st.builds(lambda a, b: ["call", *a, "result", *b], EXTRA, EXTRA),
)


@EACH_API
@given(start=EXTRA, turns=st.lists(TURNS, max_size=4))
def test_each_turn_extends_the_prompt_before_and_loses_no_text(codec, start, turns):
    kinds, before = [*start, "user"], []
    for turn in [[], *turns]:
        kinds += turn
        prompt = prompt_of(codec, request(codec, kinds))
        assert prompt[: len(before)] == before
        before = prompt
    roles = " ".join(role for role, _ in before[1:])
    assert not any(bad in roles for bad in ("system", "developer", "user tool", "user user"))
    written = [f"{kind}{place}" for place, kind in enumerate(kinds) if kind != "call"]
    assert sorted(" ".join(text for _, text in before).split()) == sorted(["S", *written])


def test_an_image_survives_and_the_form_of_text_does_not_matter():
    image = {"type": "image_url", "image_url": {"url": "data:"}}
    body = request(CHAT, ["user", "system"])
    as_strings = mended(CHAT, body, STRICT)
    body["messages"][1]["content"] = [{"type": "text", "text": "user0", "cache_control": {}}]
    assert mended(CHAT, body, STRICT) == as_strings
    body["messages"][1]["content"].append(image)
    assert mended(CHAT, body, STRICT)["messages"][1]["content"][1] == image


@pytest.mark.parametrize(
    ("codec", "system"),
    [
        (MESSAGES, [{"type": "text", "text": BILLING}, {"type": "text", "text": "Be brief."}]),
        (CHAT, [{"type": "text", "text": BILLING}, {"type": "text", "text": "Be brief."}]),
        *((codec, f"{BILLING} cch=a5145;Be brief.") for codec in CODECS),
        *((codec, f"{BILLING}\n\nBe brief.") for codec in CODECS),
    ],
)
def test_the_billing_block_is_dropped(codec, system):
    assert prompt_of(codec, request(codec, ["user"], system))[0] == ("system", "Be brief.")


@EACH_API
def test_a_user_who_quotes_the_billing_block_is_left_alone(codec):
    body = {codec.history_field: [item(codec, "user", BILLING)]}
    assert prompt_of(codec, body) == [("user", BILLING)]
