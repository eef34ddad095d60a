"""For each way in which a client rewrites its history, the status names the place."""

from zlib import crc32

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.api.call import read_call
from draftgate.api.wire.chat import Chat
from draftgate.api.wire.messages import Messages
from draftgate.api.wire.responses import Responses
from draftgate.pool.cache.differences import Item, Outline, first_difference
from draftgate.telemetry.requests import Where
from tests.support.apis import CHAT, MESSAGES, RESPONSES
from tests.support.scenes import filler, scene
from tests.support.virtual.gateway import serve

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
# Each word is a message, whose first letter is its role. In capitals, it is a tool.
REWRITES = {
    "memories in the system prompt": ("s u1 a1 u2", "s+ u1 a1 u2 a2 u3", Where("system")),
    "retrieved text in the newest message": (
        "s u1 a1 u2+",
        "s u1 a1 u2 a2 u3+",
        Where("message", 3, "user"),
    ),
    "files after the history": (
        "s umap a0 u1 a1 ufiles aok u2",
        "s umap a0 u1 a1 u2 a2 ufiles aok u3",
        Where("message", 5, "user", "reordered"),
    ),
    "a new repo map": (
        "s uex aex umap a0 u1 a1 u2",
        "s uex aex umap+ a0 u1 a1 u2 a2 u3",
        Where("message", 3, "user"),
    ),
    "a reminder that leaves the first message": (
        "s u1+ a1 t1 a2 t2",
        "s u1 a1 t1 a2 t2 a3 u2+",
        Where("message", 1, "user"),
    ),
    "a reminder that is taken out": (
        "s u1 a1 u2 s1 a2 t2",
        "s u1 a1 u2 a2 t2 a3 u3 s2",
        Where("message", 4, "system", "removed"),
    ),
    "blanked tool output": (
        "s u1 a1 t1 a2 t2 a3 t3",
        "s u1 a1 tblank a2 tblank a3 t3 a4 u2",
        Where("message", 3, "tool"),
    ),
    "a stub for a repeated file": (
        "s u1 a1 ufile a2 u3",
        "s u1 a1 ustub a2 u3 a3 ufile",
        Where("message", 3, "user"),
    ),
    "the middle cut out": (
        "s u1 a1 u2 a2 u3 a3 u4",
        "s u1 a1 u4 a4 u5",
        Where("message", 3, "user", "removed"),
    ),
    "compaction": ("s u1 a1 t1 a2 u2", "s usummary", Where("message", 1, "user", "removed")),
    "compaction that keeps what the user said": (
        "s u1 a1 t1 a2 u2",
        "s u1 u2 usummary",
        Where("message", 2, "assistant", "removed"),
    ),
    "a new tool": ("A s u1 a1 u2", "A B s u1 a1 u2 a2 u3", Where("tools")),
    "a tool less": ("A B s u1 a1 u2", "B s u1 a1 u2 a2 u3", Where("tools", change="removed")),
    "tools in another order": (
        "A B s u1 a1 u2",
        "B A s u1 a1 u2 a2 u3",
        Where("tools", change="reordered"),
    ),
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    with serve(folder, scene(folder, args="-c 32768", probe=False).config) as running:
        yield running


def send(gateway, tag, words, path=CHAT, headers=None):
    """Returns its large read."""
    messages = [
        {
            "role": ROLES[word[0]],
            "content": filler(1200, f"secret{word}x{crc32(tag.encode()) % 9999}x"),
        }
        for word in words.split()
        if word.islower()
    ]
    tools = [{"type": "function", "function": {"name": w}} for w in words.split() if w.isupper()]
    body = {"input" if path == RESPONSES else "messages": messages, "tools": tools}
    gateway.http.post(path, json=body | {"model": "m@off"}, headers=headers).raise_for_status()
    return gateway.requests()[0]["attempts"][-1]["reread"]


@pytest.mark.parametrize("case", REWRITES)
def test_the_place_is_named(gateway, case):
    before, after, where = REWRITES[case]
    # Only its session tells a summary from a new conversation.
    headers = {"x-session-id": case} if case.startswith("compaction") else None
    assert send(gateway, case, before, headers=headers)["where"] is None
    reread = send(gateway, case, after, headers=headers)
    assert reread["cause"] == "prefix_changed" and Where(**reread["where"]) == where
    assert reread["tokens"] > 1024 and reread["seconds"] > 0
    assert "secret" not in f"{gateway.model()} {gateway.requests()} {gateway.output()}"


def test_a_new_conversation_with_the_same_system_prompt_is_new(gateway):
    send(gateway, "new", "s u1 a1 u2")
    assert send(gateway, "new", "s u7")["cause"] == "new"


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_cause_that_repeats_is_advised_on(gateway, path):
    history = "u0"
    for turn in range(3):
        claude = {"user-agent": "claude-cli/2.1.358 (external, cli)"}
        send(gateway, path, f"{history} s{turn}", path, claude)
        history += f" s{turn}+ a{turn} u{turn + 1}"
    place = {"part": "message", "index": 4, "role": "system", "change": "changed"}
    [total] = [each for each in gateway.model()["prefix_changes"] if each["where"] == place]
    [advice] = [line for line in gateway.model()["advice"] if total["summary"] in line]
    assert "message 4 (system) changed" in advice and total["count"] >= 2
    assert advice.endswith("In Claude Code, set CLAUDE_CODE_TOTAL_TOKENS_REMINDER=off.")


def outline(codec, items):
    return read_call(codec, {codec.history_field: items}, {})[0].outline


ASKED, SAID = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
BLOCKS = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]
THOUGHTS = [
    (Chat(), [SAID | {"reasoning_content": "Hm."}]),
    (Chat(), [SAID | {"content": "<think>Hm.</think>So."}]),
    (Messages(), [SAID | {"content": BLOCKS}]),
    (Responses(), [{"type": "reasoning", "content": [{"text": "Hm."}]}, SAID]),
]


@pytest.mark.parametrize(("codec", "thinking"), THOUGHTS)
def test_reasoning_that_the_client_or_the_template_drops(codec, thinking):
    talk, where = [ASKED, *thinking, {"role": "tool"}], Where("message", len(thinking), "assistant")
    before = outline(codec, talk)
    dropped = outline(codec, [ASKED, SAID, {"role": "tool"}, SAID, ASKED])
    assert first_difference(before, dropped, kept_prompt=False) == (where, "client")
    kept = outline(codec, [*talk, SAID, ASKED])
    assert first_difference(before, kept, kept_prompt=False) == (where, "template")
    assert first_difference(before, kept, kept_prompt=True).where.index == len(talk)


def test_moving_cache_control_changes_nothing():
    marked = ASKED | {"content": [{"type": "text", "text": "Why?", "cache_control": {}}]}
    before, now = outline(Chat(), [marked]), outline(Chat(), [ASKED, SAID, marked])
    assert first_difference(before, now, kept_prompt=False) is None


def test_a_role_is_no_way_to_put_text_in_the_status():
    assert outline(Chat(), [{"role": "secret"}]).items[0].role == "other"


@given(*[st.lists(st.integers(0, 4), max_size=6)] * 2)
def test_the_place_is_the_first_that_differs(before, now):
    outlines = (
        Outline([], 0, [Item(at, "user", text, 0, True) for at, text in enumerate(texts)], "")
        for texts in (before, now)
    )
    found = first_difference(*outlines, kept_prompt=False)
    at = found.where.index if found else len(before)
    assert before[:at] == now[:at] and (not found or before[at : at + 1] != now[at : at + 1])
