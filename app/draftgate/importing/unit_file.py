"""systemd's unit syntax, whose keys repeat, as those of an INI file cannot."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from draftgate.importing.scope import ShellError

_SECTION = re.compile(r"\s*+\[([A-Z][\w-]*+)\]\s*+")
_SETTING = re.compile(r"\s*+([A-Z][A-Za-z0-9]*[a-z][A-Za-z0-9]*+)\s*+=(.*)")
_FLAG = re.compile(r"\s*+[-–—]+[a-z]")
_WORD = re.compile(r"""\s*+((?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|\\.?|[^\s"'\\])++)""")
_PIECE = re.compile(r""""((?:\\.|[^"\\])*+)"|'((?:\\.|[^'\\])*+)'|((?:\\.?|[^"'\\])++)""")
_ESCAPES = {"n": "\n", "t": "\t", "s": " ", **{char: char for char in "\\\"'; "}}


@dataclass(frozen=True, slots=True)
class Setting:
    line: int
    key: str  # or a section's name in brackets
    value: str = ""


def read_settings(text: str) -> tuple[list[Setting], str]:
    """The settings, and the text around them with each line in its place."""
    settings: list[Setting] = []
    around: list[str] = []
    parts: list[str] = []  # of the last setting's value
    goes_on = False
    for number, line in enumerate([*text.split("\n"), "[End]"], start=1):
        around.append("")
        if line.lstrip().startswith(("#", ";")) or not line.strip():
            continue
        section, setting = _SECTION.fullmatch(line), _SETTING.fullmatch(line)
        # A web page may swallow the backslash, or leave one at the end of the command.
        if parts and ((goes_on and not section) or _FLAG.match(line)):
            parts.append(line)
        else:
            if parts:
                last = settings.pop()
                value = " ".join(part.strip().removesuffix("\\") for part in parts)
                settings.append(Setting(last.line, last.key, value.strip()))
            parts = [setting[2]] if setting else []
            if setting or section:
                settings.append(Setting(number, setting[1] if setting else line.strip()))
            else:
                around[-1] = line
        goes_on = line.rstrip().endswith("\\")
    return settings[:-1], "\n".join(around)


def split_words(value: str) -> Iterator[str]:
    position, value = 0, value.rstrip()
    while position < len(value):
        word = _WORD.match(value, position)
        if word is None:
            raise ShellError("a quote is never closed. Close it")
        position = word.end()
        unquoted = "".join(map("".join, _PIECE.findall(word[1])))
        yield re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), unquoted)
