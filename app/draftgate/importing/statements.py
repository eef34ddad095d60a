"""Finds the statements in pasted text, past Markdown, prompts and prose, and their shell."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from draftgate.config.text import without_web_marks
from draftgate.errors import ConfigError
from draftgate.importing.scope import Scope, ShellError
from draftgate.importing.shells import READERS, Shell

_FENCE = re.compile(r"\s*+(?:`{3,}+|~{3,}+)\s*+([\w+-]*+)\s*+")
_INLINE_CODE = re.compile(r"[^`]*+(`++)([^`]++)\1[^`]*+")
_STARTS_A_COMMAND = re.compile(r"(\$ |\w+=\S* )*+(docker |\S*llama[-_]server\S* [-–—])")
_LANGUAGES = dict.fromkeys(("powershell", "pwsh", "ps", "ps1"), Shell.POWERSHELL) | dict.fromkeys(
    ("bat", "batch", "cmd", "dos"), Shell.CMD
)
_PROMPT = re.compile(
    r"""[^\S\n]*+(?:
        (?:\([\w.-]++\)\ )?(?:
            PS(?:\ [^>\n]*+)?>
          | [A-Za-z]:\\[^>\n"]{0,200}?(?<![\s\d])>
          | \[?[\w.-]++@[\w.-]++[:\ ][^$\#%\n]*+[$\#%][ ]
          | ➜\ +\S++(?:\ git:\S++)?(?:\ ✗)?[ ]
          | (?:[~/][^\s$]*+\ ?|[\w.-]++)?\$[ ]
          | [%❯>›»][ ]
        )
      | ExecStart=
    )?[^\S\n]*+""",
    re.VERBOSE,
)
_SURE_SIGNS = (
    (
        Shell.POWERSHELL,
        r" `[ \t]*+$|^(\(\S+\) )?PS( [^>\n]*+)?>|^[ \t]*+(\$env:|\$\w+ ?=|& ?[\"'$.])",
    ),
    (Shell.CMD, r" \^[ \t]*+$|^@echo |^[ \t]*+set \"?\w+=|^[a-z]:\\[^>\n\"-]{0,200}(?<![\s\d])>"),
    (Shell.BASH, r" \\[ \t]*+$|^#!|^[ \t]*+(\$ |export )"),
)
_WINDOWS = re.compile(
    r"\b[a-z]:\\|\.exe\b|(?<![^\s\"'])\.\.?\\|\\[\w.-]+\.gguf|%\w\w+%", re.IGNORECASE
)
_LIKE_POWERSHELL = re.compile(r"(?<!\S)'|\$env:|\S`[ \t]*+$", re.IGNORECASE | re.MULTILINE)
_NOT_A_STATEMENT = re.compile(
    r"#|::|@?(?:rem|echo)\b|[^\"'=\n-]*\w['’](?:s|m|t|d|ve|re|ll)\s", re.IGNORECASE
)
_MAY_MATTER = re.compile(
    r"(?<!\S)[-–—−]+[a-z]|[\\`^]\s*+$|=|llama[-_]server|^(?:cd|pushd|set-location|export|unset) ",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Statement:
    line: int
    words: list[str]


def read_statements(text: str, name: str, scope: Scope, shell: Shell | None) -> Iterator[Statement]:
    """Lazily, since the caller's assignments to `scope` bear on the statements after them."""
    for first_line, language, block in _blocks(without_web_marks(text)):
        usual = shell or _sure_shell(block) or _LANGUAGES.get(language) or _likely_shell(block)
        line, position = first_line, 0
        for paragraph in re.finditer(r"(?:[^\S\n]*+\S[^\n]*+(?:\n|\Z))++|[^\n]*+\n|[^\n]++", block):
            read = READERS[shell or _sure_shell(paragraph[0]) or usual]
            while position < paragraph.end():
                start = position
                words: list[str] = []
                prompt = _PROMPT.match(block, position)
                position = prompt.end() if prompt else position
                if (end := _skipped_line(block, start, position)) is not None:
                    position = end
                else:
                    try:
                        words, position = read(block, position, scope)
                    except ShellError as error:
                        raise ConfigError(f"{name}:{line}: {error}.") from None
                if words:
                    yield Statement(line, words)
                line += block.count("\n", start, position)


def _skipped_line(block: str, start: int, position: int) -> int | None:
    """Where a line of prose, output or comment ends. Its apostrophes would open a quote."""
    if start and block[start - 1] != "\n":
        return None
    end = block.find("\n", position) + 1 or len(block)
    rest = block[position:end]
    is_note = _NOT_A_STATEMENT.match(rest) and not re.search("&&|;", rest.partition("#")[0])
    return end if is_note or not _MAY_MATTER.search(rest) else None


def _blocks(text: str) -> list[tuple[int, str, str]]:
    """Each fenced block with its first line and language, or else the whole text."""
    lines = text.split("\n")
    if all(line.startswith(">") for line in lines if line.strip()):  # a Markdown quotation
        lines = [line[1:] for line in lines]
    fences = [
        (n, match[1].lower()) for n, line in enumerate(lines) if (match := _FENCE.fullmatch(line))
    ]
    if len(fences) > 1:
        ends = [n for n, _ in fences[1::2]] + [len(lines)]
        return [
            (start + 2, language, "\n".join(lines[start + 1 : end]))
            for (start, language), end in zip(fences[::2], ends, strict=False)
        ]
    # A lone fence is what is left of a careless selection.
    bare = ("" if _FENCE.fullmatch(line) else _without_backticks(line) for line in lines)
    return [(1, "", "\n".join(bare))]


def _without_backticks(line: str) -> str:
    code = _INLINE_CODE.fullmatch(line) if line.count("`") in (2, 6) else None
    return code[2] if code and _STARTS_A_COMMAND.match(code[2]) else line


def _sure_shell(text: str) -> Shell | None:
    found = (s for s, sign in _SURE_SIGNS if re.search(sign, text, re.IGNORECASE | re.MULTILINE))
    return next(found, None)


def _likely_shell(text: str) -> Shell:
    if not _WINDOWS.search(text):
        return Shell.BASH
    return Shell.POWERSHELL if _LIKE_POWERSHELL.search(text) else Shell.CMD
