"""Cuts a command out of a line that is not shell code: a process list, or a forum's prose."""

import re

from draftgate.config.fields import plain_dashes
from draftgate.config.server_command import WRAPPERS
from draftgate.engine.args import flags, switches
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.importing.programs import ENGINES, MENTIONING, SHELLS, names_a_model

MAX_LINE = 20_000

# A line of the shell's history does have quotes. It has two spaces after its number, so it fails.
_LISTED = re.compile(
    r"""(?P<variables>(?:\w++=\S*+[ ]++)*+)
        (?: [└├─]*+\d++ | (?:\S++[ ]++){0,9}?\d++[ ].{0,120}?(?<!\S)[\d:-]+:\d\d(?:\.\d++)? )
        [ ](?P<program>\S{0,300}?llama(?:[-_]server\S*+|[ ]server?))[ ](?P<arguments>-.*+)""",
    re.VERBOSE,
)
_START = re.compile(
    r"""(?<![^\s`"'“(:])(?:[A-Z_][A-Z0-9_]*+=\S*+[ ]++){0,20}
        (?: (?:docker|podman)[ ]run[ ].{0,2000}?(?<!\S)[^\s=:]*llama[^\s=:]*:[\w.-]++
          | (?:[A-Za-z]:)?[^\s`"'“(:]{0,300}?llama(?:[-_]server[\w.-]*+|[ ]server?)
        )(?=[ \\^`]++[-–—−])""",
    re.VERBOSE,
)
_WORD = re.compile(
    r"""(?:\s++[\\^`](?=\s))*+\s++((?:"(?:\\.|[^"\\])*+"|'[^']*+'|[“‘].*?[”’]|\S)++)"""
)
_PLAIN_WORD = re.compile(r"(?:[-*>]\s+|\d+\.\s+)?\(?([\w'’*]+)[.,:!]?\**\s")
_SENTENCE = re.compile(r"(?:\s+\(?[^\W\d_][\w'’]*+[.,:!?]?(?=\s|$)){3}")
_STARTS_CODE = {*WRAPPERS, *MENTIONING, *ENGINES, *SHELLS, "cd", "export", "set", "eval", "alias"}
_HOLDS_SETTINGS = re.compile(r"(?<!\S)[-–—]{1,2}[a-z]|[A-Z_]{2}=|\bkey\b")


def from_process_list(line: str) -> list[str] | None:
    """The words of a line of `pgrep -a`, `ps` or `systemctl status`, where nothing is quoted."""
    found = _LISTED.fullmatch(line)
    if found is None or line.endswith((" \\", " ^", " `")):
        return None
    words = [*found["variables"].split(), *found["program"].split()]
    for option in LlamaArgs(found["arguments"].split(" ")).options:
        is_one = option.values and switches.most_values(option.flag) == 1
        words += [option.flag, " ".join(option.values)] if is_one else option.tokens
    return words


def from_prose(line: str) -> tuple[str, bool] | None:
    """The commands with ` & ` between them, and whether the prose may hold settings too.

    None for a line that is all command, or has none.
    """
    if len(line) > MAX_LINE or "llama" not in line or line.startswith(("#", "::")):
        return None
    commands: list[str] = []
    prose: list[str] = []
    position = 0
    while start := _START.search(line, position):
        before = line[position : start.start()]
        end, words = _end_of_arguments(line, start.end(), quoted=before[-1:])
        if names_a_model(words):
            if not commands and not _is_prose(line[: start.start()], line[end:]):
                return None
            commands.append(line[start.start() : end])
            prose.append(before)
        else:
            prose.append(line[position:end])
        position = end
    if not commands:
        return None
    has_more = _HOLDS_SETTINGS.search(" ".join([*prose, line[position:]]))
    return " & ".join(commands), bool(has_more)


def _is_prose(before: str, after: str) -> bool:
    if re.search(r"[\\^]\s*$|\s`\s*$", after) or re.match(r"\s+[\"']?[$%!@]", after):
        return False  # the command goes on
    if not before:
        return bool(_SENTENCE.match(after.lstrip(".,")))
    first = _PLAIN_WORD.match(before)
    if first is None or first[1] in _STARTS_CODE or re.search(r"&&|\|\||;\s*$|\bthen\s*$", before):
        return False
    is_sentence = first[1][0].isupper() and first[1].lower() not in ("echo", "rem", "set")
    return is_sentence or not (first[1].isupper() or re.search(r"""[="$]|\s['-]""", before))


def _end_of_arguments(line: str, position: int, quoted: str) -> tuple[int, list[str]]:
    """Each flag takes the values that it can, and the first word that is left over is prose."""
    closing = {"`": "`", "'": "'", '"': '"', "“": "”", "(": ")"}.get(quoted)
    closed_at = line.find(closing, position) if closing else -1
    line = line[:closed_at] if closed_at > 0 else line
    words: list[str] = []
    flag, wanted = "", 0
    while word := _WORD.match(line, position):
        text = word[1] if word[1] in (".", "..") else word[1].rstrip(".,;:?") or word[1]
        name, equals, _ = plain_dashes(text).partition("=")
        is_choice = flags.canonical(flag) in switches.ON_OFF_OR_AUTO
        if flags.looks_like_flag(name):
            flag, wanted = name, 0 if equals else switches.most_values(name)
        elif wanted and not (is_choice and text not in ("on", "off", "auto", "0", "1")):
            wanted = wanted - 1 if ":" not in text else 0
        else:
            break
        words.append(text)
        position = word.start(1) + len(text)
        if text != word[1]:
            break
    return position, words
