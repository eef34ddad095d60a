import pytest

from draftgate.policy.prompts.content import guess_content
from draftgate.policy.prompts.prompt import Message, Prompt
from draftgate.policy.types import Content

CODE = "def area(r):\n    pi = 3.14\n    return pi * r * r\n"


def prompt_of(*texts, **fields):
    roles = ("user", "assistant")
    return Prompt(messages=[Message(roles[at % 2], t) for at, t in enumerate(texts)], **fields)


@pytest.mark.parametrize(
    ("prompt", "content"),
    [
        (prompt_of(), Content.PROSE),
        (prompt_of("Tell me a story."), Content.PROSE),
        (prompt_of("Why did Rome change?"), Content.PROSE),
        (prompt_of("Write a C++ ring buffer."), Content.CODE),
        (prompt_of(f"Explain:\n{CODE}"), Content.CODE),
        (prompt_of(f"Rename r to radius:\n{CODE}"), Content.EDIT),
        (prompt_of("Area?", CODE, "Now fix pi."), Content.EDIT),
        (prompt_of("Some long text. " * 999 + "Proofread it."), Content.EDIT),
        (prompt_of("Tell me a story.", tools=True), Content.TOOL),
    ],
)
def test_the_kind_of_answer(prompt, content):
    assert guess_content(prompt) is content


@pytest.mark.parametrize(
    ("roles", "turn"),
    [
        ("user", 0),
        ("user assistant", 0),
        ("user assistant user", 1),
        ("user assistant assistant tool", 1),
        ("user assistant tool assistant user assistant", 2),
    ],
)
def test_turns_count_finished_answers(roles, turn):
    assert Prompt(messages=[Message(role, "") for role in roles.split()]).turn == turn
