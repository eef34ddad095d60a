"""Guess what kind of answer a prompt asks for. A wrong guess only blurs the speed estimates."""

import re

from draftgate.policy.prompts.prompt import Prompt
from draftgate.policy.types import Content

# Instructions sit at the edges of a message, and the guess must not cost more on a long one.
EDGE = 300  # characters at each end, that are searched for words
SAMPLE = 2000  # characters at the end, that are searched for code
WORTH_COPYING = 200  # characters; an edit of less has too little for a drafter to copy

_WORD = re.compile(r"[a-z+#]+")
_EDIT_WORDS = frozenset(
    _WORD.findall(
        "rename renamed rewrite refactor replace replaced repeat change changed fix correct edit "
        "modify update proofread reformat copy verbatim unchanged remove add insert"
    )
)
_CODE_WORDS = frozenset(
    _WORD.findall(
        "code function script implement regex sql python javascript typescript java golang c++ "
        "c# bash html css json yaml compile traceback dockerfile"
    )
)
_CODE_MARKS = (";\n", "{\n", "):\n", "()", " = ", "\n    ", "\n\t", "=>")


def guess_content(prompt: Prompt) -> Content:
    if prompt.tools:
        return Content.TOOL
    if not prompt.messages:
        return Content.PROSE
    latest = prompt.messages[-1].text
    earlier = "".join(message.text[-SAMPLE:] for message in prompt.messages[-3:-1])
    words = set(_WORD.findall(f"{latest[:EDGE]} {latest[-EDGE:]}".lower()))
    has_code = _looks_like_code(latest[-SAMPLE:])
    if words & _EDIT_WORDS and (
        has_code or _looks_like_code(earlier) or len(latest) + len(earlier) >= WORTH_COPYING
    ):
        return Content.EDIT
    return Content.CODE if has_code or words & _CODE_WORDS else Content.PROSE


def _looks_like_code(text: str) -> bool:
    return "```" in text or sum(text.count(mark) for mark in _CODE_MARKS) >= 3 + len(text) // 400
