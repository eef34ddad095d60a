"""The passages of a pasted text that may hold commands or a file."""

import re
from dataclasses import dataclass

from draftgate.config.text import without_web_marks

_FENCE = re.compile(r"\s*+(?:`{3,}+|~{3,}+)\s*+([\w+-]*+)\s*+")
_INLINE_CODE = re.compile(r"[^`]*+(`++)([^`]++)\1[^`]*+")
_STARTS_A_COMMAND = re.compile(r"(\$ |\w+=\S* )*+(docker |\S*llama[-_]server\S* [-–—])")


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    line: int = 1
    language: str = ""

    @property
    def in_place(self) -> str:
        """With blank lines for those above it, so that a parser counts lines as the user does."""
        return "\n" * (self.line - 1) + self.text


def passages(text: str) -> list[Passage]:
    """Each fenced block, or else the whole text."""
    lines = without_web_marks(text).split("\n")
    if all(line.startswith(">") for line in lines if line.strip()):  # a Markdown quotation
        lines = [line[1:] for line in lines]
    fences = [
        (n, match[1].lower()) for n, line in enumerate(lines) if (match := _FENCE.fullmatch(line))
    ]
    if len(fences) > 1:
        ends = [n for n, _ in fences[1::2]] + [len(lines)]
        return [
            Passage("\n".join(lines[start + 1 : end]), start + 2, language)
            for (start, language), end in zip(fences[::2], ends, strict=False)
        ]
    # A lone fence is what is left of a careless selection.
    bare = ("" if _FENCE.fullmatch(line) else _without_backticks(line) for line in lines)
    return [Passage("\n".join(bare))]


def _without_backticks(line: str) -> str:
    code = _INLINE_CODE.fullmatch(line) if line.count("`") in (2, 6) else None
    return code[2] if code and _STARTS_A_COMMAND.match(code[2]) else line
