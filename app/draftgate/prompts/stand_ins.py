"""Conversations that stand in for a user's own: half an agent's with its tools, half chat."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import orjson

from draftgate.policy.types import Content, Situation
from draftgate.prompts import tasks
from draftgate.prompts.filler import Filler, passage

CONVERSATIONS, TURNS = 12, 3
CHARACTERS_A_TOKEN = 3  # few, so that a prompt is no longer than was meant
TOOLS_TOKENS = 250

Message = dict[str, Any]
_AGENT = "You are a coding agent. Work with the tools, and say what you do as you go."
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "type": "object",
                "properties": {field: {"type": "string"} for field in fields},
                "required": fields,
            },
        },
    }
    for name, fields in {"read_file": ["path"], "write_file": ["path", "content"]}.items()
]


@dataclass(frozen=True, slots=True)
class StandIn:
    body: dict[str, Any]  # of a chat completion
    situation: Situation
    new_tokens: int  # since the turn before


def stand_ins(filler: Filler, depth: int, answer: int) -> Iterator[StandIn]:
    """Each conversation ends near `depth` tokens. Their numbers are below those of real ones."""
    for number in range(1, CONVERSATIONS + 1):
        with_tools, before = number % 2 == 1, 0
        messages: list[Message] = []
        turns = (_agents_turns if with_tools else _chats_turns)(filler, number, depth, answer)
        for turn, (added, content) in enumerate(turns):
            messages = [*messages, *added]
            body = {"messages": messages, **({"tools": _TOOLS} if with_tools else {})}
            tokens = len(orjson.dumps(body)) // (CHARACTERS_A_TOKEN + 1)
            situation = Situation(-number, tokens, turn, content, tools=with_tools)
            yield StandIn(body, situation, tokens - before if turn else tokens // TURNS)
            before = tokens


def _agents_turns(
    filler: Filler, number: int, depth: int, _answer: int
) -> Iterator[tuple[list[Message], Content]]:
    size = CHARACTERS_A_TOKEN * max(depth - TOOLS_TOKENS, depth // 4) // (TURNS + 1)
    notes = passage(filler.code, 2 * size, f"notes {number}")
    opening = f"{tasks.chore(Random(number))}\n\nmain.py:\n{notes}"
    yield [{"role": "system", "content": _AGENT}, _user(opening)], Content.TOOL
    for turn in range(1, TURNS):
        name, arguments = f"call_{number}_{turn}", f'{{"path": "part_{turn}.py"}}'
        function = {"name": "read_file", "arguments": arguments}
        call = {"id": name, "type": "function", "function": function}
        text = passage(filler.code, size, name)
        yield (
            [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": name, "content": text},
            ],
            Content.TOOL,
        )


def _chats_turns(
    filler: Filler, number: int, depth: int, answer: int
) -> Iterator[tuple[list[Message], Content]]:
    random = Random(number)
    block = passage(filler.code, CHARACTERS_A_TOKEN * min(2 * answer, depth // 4), f"edit {number}")
    asked = [
        (tasks.story(random), Content.PROSE),
        (tasks.program(random), Content.CODE),
        (tasks.edit(random, block), Content.EDIT),
    ]
    before = passage(filler.prose, CHARACTERS_A_TOKEN * depth // 2, f"chat {number}")
    for turn, (task, content) in enumerate(random.sample(asked, TURNS)):
        said = {"role": "assistant", "content": "That is done."}
        yield [said, _user(task)] if turn else [_user(f"{before}\n\n{task}")], content


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
