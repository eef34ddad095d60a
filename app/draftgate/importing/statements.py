"""Finds the statements in pasted text, past prompts and prose, and their shell."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from draftgate.errors import ConfigError
from draftgate.importing.control import Block, find_blocks
from draftgate.importing.excerpts import from_process_list, from_prose
from draftgate.importing.markdown import Passage
from draftgate.importing.powershell import as_statements, read_powershell
from draftgate.importing.scope import Guess, Scope, ShellError
from draftgate.importing.shells import Read, Shell, read_bash, read_cmd

READERS: dict[Shell, Callable[[str, int, Scope], Read]] = {
    Shell.BASH: read_bash,
    Shell.POWERSHELL: read_powershell,
    Shell.CMD: read_cmd,
}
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
    )?[^\S\n]*+""",
    re.VERBOSE,
)
_SURE_SIGNS = (
    (
        Shell.POWERSHELL,
        r" `[ \t]*+$|^(\(\S+\) )?PS( [^>\n]*+)?>|^[ \t]*+(\$env:|\$\w+ ?=|& ?[\"'$.(])"
        r"|^[ \t]*+(param\s*+\(|\[\w+\] ?\$\w)|\b(join|resolve)-path |^(set|push)-location ",
    ),
    (
        Shell.CMD,
        r" \^[ \t]*+$|^@echo |^setlocal|^[ \t]*+set \"?\w+=|^[a-z]:\\[^>\n\"-]{0,200}(?<![\s\d])>",
    ),
    (Shell.BASH, r" \\[ \t]*+$|^#!|^[ \t]*+(\$ |export )"),
)
_WINDOWS = re.compile(
    r"\b[a-z]:\\|\.exe\b|(?<![^\s\"'])\.\.?\\|\\[\w.-]+\.gguf|%\w\w+%", re.IGNORECASE
)
_LIKE_POWERSHELL = re.compile(
    r"(?<!\S)'|\$env:|\S`[ \t]*+$|^& | -[\w-]++ \(", re.IGNORECASE | re.MULTILINE
)
_NOT_A_STATEMENT = re.compile(
    r"#|::|@?(?:rem|echo)\b|[^\"'=\n-]*\w['’](?:s|m|t|d|ve|re|ll)\s", re.IGNORECASE
)
_IS_BLANK = re.compile(r"\n|#|::|@?rem\b", re.IGNORECASE)  # or a comment
_MAY_MATTER = re.compile(
    r"(?<!\S)[-–—−]+[a-z]|[\\`^]\s*+$|=|llama[-_]server|llama serve|^&? ?\"?[$%]"
    r"|^\(?(?:cd|pushd|(?:set|push)-location|export|unset|source|\.|eval|exec|call|set --) "
    r"|^(?:cd|popd|pop-location)\b|^remove-item .*env:",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Statement:
    line: int
    words: list[str]
    inside: tuple[Block, ...] = ()
    relies_on: tuple[Guess, ...] = ()  # the uncertain variables that its words use
    inherits: tuple[Guess, ...] = ()  # those that a program would be started with
    doubts: tuple[str, ...] = ()
    follows_prose: bool = False

    @property
    def block(self) -> Block | None:
        """The innermost one that makes it uncertain whether this runs."""
        return next((block for block in reversed(self.inside) if not block.is_chain), None)


def read_statements(
    passage: Passage, name: str, scope: Scope, shell: Shell | None
) -> Iterator[Statement]:
    """Reads one at a time, since what the caller assigns in `scope` changes the next."""
    text, line, position = passage.text, passage.line, 0
    usual = shell or _sure_shell(text) or _LANGUAGES.get(passage.language) or _likely_shell(text)
    scope.delays_expansion |= "enabledelayedexpansion" in text.lower()
    text = as_statements(text, scope) if usual is Shell.POWERSHELL else text
    try:
        ahead = find_blocks(text, line, usual)[::-1]
    except ValueError as error:
        raise ConfigError(f"{name}: {error}. Paste the llama-server commands alone.") from None
    inside: list[Block] = []
    follows_prose = False
    for paragraph in re.finditer(r"(?:[^\S\n]*+\S[^\n]*+(?:\n|\Z))++|[^\n]*+\n|[^\n]++", text):
        read = READERS[shell or _sure_shell(paragraph[0]) or usual]
        while position < paragraph.end():
            start = position
            prompt = _PROMPT.match(text, position)
            first = prompt.end() if prompt else position
            try:
                scope.relied_on, scope.line = [], line
                found, position, has_more = _next(text, start, first, read, scope)
                # A separator belongs to the next statement, and so does a block that starts there.
                end = first + len(text[first:position].rstrip("&|;\n"))
                while ahead and ahead[-1].start < end:
                    inside.append(ahead.pop())
                    scope.enter(inside[-1])
            except ShellError as error:
                raise ConfigError(f"{name}:{line}: {error}.") from None
            inside = [block for block in inside if block.end > first]
            for words in filter(None, found):
                guesses = tuple(dict.fromkeys(scope.relied_on)), tuple(scope.exported_guesses())
                doubts = ("the prose around the command may hold more settings",) * has_more
                yield Statement(line, words, tuple(inside), *guesses, doubts, follows_prose)
            if not _IS_BLANK.match(text, first):
                follows_prose = not any(found)
            line += text.count("\n", start, position)


def _next(
    text: str, start: int, first: int, read: Callable[[str, int, Scope], Read], scope: Scope
) -> tuple[list[list[str]], int, bool]:
    """The statements from `first` on, where they end, and whether prose may add to them."""
    if not start or text[start - 1] == "\n":
        end = text.find("\n", first) + 1 or len(text)
        if listed := from_process_list(text[first:end].rstrip()):
            return [listed], end, False
        if excerpt := from_prose(text[first:end].rstrip()):
            commands, has_more = excerpt
            found, position = [], 0
            while position < len(commands):
                words, position = read(commands, position, scope)
                found.append(words)
            return found, end, has_more
        if _is_skipped(text[first:end]):
            return [], end, False
    words, end = read(text, first, scope)
    return [_ungrouped(words, text[first:end].rstrip(" \t\n;&|"))], end, False


def _ungrouped(words: list[str], written: str) -> list[str]:
    """Without the brackets of a group that starts or ends here, as in `(cd a && b)`."""
    for opening, closing in ("()", "{}"):
        if words and written.startswith(opening):
            words = [words[0][1:], *words[1:]] if words[0][1:] else words[1:]
            written = written[1:]
        is_open = written.count(closing) > written.count(opening) and written[-2:-1] != "\\"
        if words and is_open and written.endswith(closing) and words[-1].endswith(closing):
            words = [*words[:-1], words[-1][:-1]] if words[-1][:-1] else words[:-1]
    return words


def _is_skipped(line: str) -> bool:
    """Prose, output or a comment, whose apostrophes would open a quote."""
    is_note = _NOT_A_STATEMENT.match(line) and not re.search("&&|;", line.partition("#")[0])
    return bool(is_note) or not _MAY_MATTER.search(line)


def _sure_shell(text: str) -> Shell | None:
    found = (s for s, sign in _SURE_SIGNS if re.search(sign, text, re.IGNORECASE | re.MULTILINE))
    return next(found, None)


def _likely_shell(text: str) -> Shell:
    if not _WINDOWS.search(text):
        return Shell.BASH
    return Shell.POWERSHELL if _LIKE_POWERSHELL.search(text) else Shell.CMD
