"""The words of one statement in bash, PowerShell or cmd.

Each reader takes the text and a position, and returns the words and the next position. It drops
redirections, stops at a pipe or a separator, and spells assignments as bash does.
"""

import codecs
import re
from collections.abc import Callable
from enum import StrEnum

from draftgate.importing.scope import Scope, ShellError

Read = tuple[list[str], int]


class Shell(StrEnum):
    BASH = "bash"
    POWERSHELL = "powershell"
    CMD = "cmd"


UNCLOSED = "a quote or a bracket is never closed. Close it, or name the shell with --shell"
_ASCII_QUOTES = str.maketrans("“”„‘’", '"""\'\'')
# A web page may add blanks after the mark, and a terminal its second prompt after the break.
_BREAK = r"[^\S\n]*+(?:\n(?:>>? (?=\s*+[-–—])|More\? )?|\Z)"
_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
_SHARED = r"""
    (?P<gap>[^\S\n]+)
  | (?P<redirect>(?:(?<!\S)[\d*]|&)?(?:>>?|<)(?:&[\d-]|&?))
  | (?P<end>\n|[;|&]+)
  | (?<![^\s=])(?P<typographic>[“”„][^\n]*?[“”](?!\S)|[‘’][^\n]*?[‘’](?!\S))
  | (?<![^\s=])(?P<unclosed>[“”„‘’])
  | (?<!\S)(?P<comment>\#[^\n]*)
"""
_BASH_VARIABLE = rf"\$(?:[A-Za-z_]\w*|\{{[^{{}}\n]*+\}}|[\d@*])|{_SUBSTITUTION}|`[^`]*+`"
_BASH = re.compile(
    rf"""(?P<joint>\\{_BREAK}|(?<!\S)\\[^\S\n]++(?=[-\#])) | {_SHARED}
  | (?<![^\s=])(?P<windows>(?:[A-Za-z]:|\.\.?)\\[^\s"';|&<>]++)
  | '(?P<literal>[^']*+)'
  | \$'(?P<ansi>(?:[^'\\]|\\.)*+)'
  | "(?P<quoted>(?:{_SUBSTITUTION}|[^"\\]|\\.)*+)"
  | (?P<variable>{_BASH_VARIABLE})
  | \\(?P<escaped>.)
  | (?P<plain>[^\s"'`\\$;|&<>=]++|=|\$(?!\())""",
    re.VERBOSE | re.DOTALL,
)
_IN_BASH_QUOTES = re.compile(rf'\\(?P<escaped>[$`"\\])|\\\n|(?P<variable>{_BASH_VARIABLE})')
_PS_VARIABLE = rf"\$(?:(?i:env):)?[A-Za-z_]\w*|\$\{{[^{{}}\n]*+\}}|{_SUBSTITUTION}"
_POWERSHELL = re.compile(
    rf"""(?P<joint>`{_BREAK}|(?<!\S)(?:--%(?!\S)|<\#.*?(?:\#>|\Z))) | {_SHARED}
  | '(?P<doubled>(?:[^']|'')*+)'
  | "(?P<quoted>(?:[^"`]|""|`.)*+)"
  | (?P<variable>{_PS_VARIABLE})
  | `(?P<escaped>.)
  | (?P<plain>[^\s"'`$;|&<>=]++|=|\$(?!\())""",
    re.VERBOSE | re.DOTALL,
)
_IN_PS_QUOTES = re.compile(rf'`(?P<escaped>.)|""|(?P<variable>{_PS_VARIABLE})', re.DOTALL)
_PS_ASSIGNMENT = re.compile(r"\$(env:)?(\w+)[^\S\n]*=[^\S\n]*", re.IGNORECASE)
_PS_CALL = re.compile(r"[&.][^\S\n]+|&(?=[\"'$.])")
_PS_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class _Words:
    def __init__(self) -> None:
        self.done: list[str] = []
        self.pieces: list[str] = []
        self.redirected = False  # the next word names a file to write or read

    def end(self) -> None:
        if self.pieces:
            self.done += [] if self.redirected else ["".join(self.pieces)]
            self.pieces, self.redirected = [], False

    def add_split(self, text: str) -> None:
        """An unquoted variable's value, which bash splits unless it is being assigned."""
        assigned = self.pieces[1:2] == ["="] and self.pieces[0].isidentifier()
        for index, part in enumerate([text] if assigned else re.split(r"\s+", text)):
            if index:
                self.end()
            self.pieces += [part] if part else []


def _read(
    text: str, position: int, pieces: re.Pattern[str], expand: Callable[[str, str, _Words], None]
) -> Read:
    words = _Words()
    while position < len(text):
        piece = pieces.match(text, position)
        if piece is None or piece["unclosed"]:
            raise ShellError(UNCLOSED)
        position, kind = piece.end(), piece.lastgroup or ""
        if kind == "end":
            break
        if kind == "joint":
            # People leave out the space before the mark, never meaning to glue a flag on.
            if text.startswith(("-", "–", "—"), position):
                words.end()
        elif kind in ("gap", "comment", "redirect"):
            words.end()
            words.redirected |= kind == "redirect" and not re.search(r"&[\d-]$", piece[0])
        elif kind == "typographic":
            words.pieces.append(piece[0][1:-1].translate(_ASCII_QUOTES))
        elif kind in ("quoted", "variable", "ansi", "doubled"):
            expand(kind, piece[kind], words)
        else:
            words.pieces.append(piece[kind])
    words.end()
    return words.done, position


def read_bash(text: str, position: int, scope: Scope) -> Read:
    def variable(written: str) -> str:
        if written in ("$@", "$*"):  # a script's own arguments
            return ""
        match = re.fullmatch(r"\$\{?(\w+)(?::?[-=]([^$]*?))?\}?", written)
        if match is None:
            return scope.leave(written)
        value = scope.get(match[1])
        if not value and match[2] is not None:
            return match[2].strip("\"'")
        return scope.leave(written) if value is None else value

    def in_quotes(match: re.Match[str]) -> str:
        return variable(match[0]) if match["variable"] else match["escaped"] or ""

    def expand(kind: str, written: str, words: _Words) -> None:
        if kind == "ansi":
            words.pieces.append(re.sub(r"\\([abfnrtv\\'\"]|x[0-7][0-9a-fA-F])", _unescape, written))
        elif kind == "quoted":
            words.pieces += [] if written == "$@" else [_IN_BASH_QUOTES.sub(in_quotes, written)]
        elif (value := variable(written)) == written:
            words.pieces.append(written)
        else:
            words.add_split(value)

    return _read(text, position, _BASH, expand)


def _unescape(match: re.Match[str]) -> str:
    return codecs.decode(match[0], "unicode_escape")


def read_powershell(text: str, position: int, scope: Scope) -> Read:
    def variable(written: str) -> str:
        match = re.fullmatch(r"\$\{?(?:env:)?(\w+)\}?", written, re.IGNORECASE)
        value = scope.get(match[1], any_case=True) if match else None
        return scope.leave(written) if value is None else value

    def in_quotes(match: re.Match[str]) -> str:
        escaped = match["escaped"] or '"'
        return variable(match[0]) if match["variable"] else _PS_ESCAPES.get(escaped, escaped)

    def expand(kind: str, written: str, words: _Words) -> None:
        if kind == "doubled":
            words.pieces.append(written.replace("''", "'"))
        else:
            quoted = kind == "quoted"
            words.pieces.append(
                _IN_PS_QUOTES.sub(in_quotes, written) if quoted else variable(written)
            )

    assignment = _PS_ASSIGNMENT.match(text, position)
    start = assignment or _PS_CALL.match(text, position)
    words, position = _read(text, start.end() if start else position, _POWERSHELL, expand)
    if assignment is None:
        return words, position
    if len(words) != 1 or words[0].startswith(("@", "(")):  # an expression, not a value
        return [], position
    return ["export"] * bool(assignment[1]) + [f"{assignment[2]}={words[0]}"], position


# cmd reads a line in three passes: %variables%, then its own marks, then the program's quoting.
_CMD_VARIABLE = re.compile(r"%%|%\*|%~\w*?\d|%([A-Za-z_]\w*)%")
_CMD = re.compile(
    rf"""(?P<joint>\^{_BREAK})
  | (?P<redirect>(?:(?<!\S)\d)?(?:>>?|<)(?:&\d|[^\S\n]*+(?:"[^"\n]*+"|[^\s&|]*+)))
  | (?P<end>\n|[&|]+)
  | (?<![^\s=])(?P<typographic>[“”„][^\n]*?[“”](?!\S))
  | (?<![^\s=])(?P<unclosed>[“”„])
  | \^(?P<escaped>.)
  | (?P<plain>"[^"\n]*+"?|[^\s"^&|<>]++|\s)""",
    re.VERBOSE,
)
_ARGV = re.compile(r'(?P<slashes>\\*+)(?P<quote>")|\s|\\++|[^\s"\\]++')
_CMD_SET = re.compile(r'@?set\s+(?:"(\w+)=(.*)"|(\w+)=(.*))', re.IGNORECASE)


def read_cmd(text: str, position: int, scope: Scope) -> Read:
    def variable(match: re.Match[str]) -> str:
        # %~dp0 is the script's folder, and relative paths start at the config's.
        fixed = {"%%": "%", "%*": "", "%~dp0": ".\\"}.get(match[0])
        value = scope.get(match[1], any_case=True) if match[1] else fixed
        return scope.leave(match[0]) if value is None else value

    pieces = []
    while piece := _CMD.match(text, position):
        position, kind = piece.end(), piece.lastgroup
        if kind == "end":
            break
        if kind == "unclosed":
            raise ShellError(UNCLOSED)
        if kind == "typographic":
            inner = piece[0][1:-1].translate(_ASCII_QUOTES).replace('\\"', '"').replace('"', '\\"')
            pieces.append(f'"{inner}"')
        elif kind in ("plain", "escaped"):
            pieces.append(piece[kind])
        elif kind == "redirect" or text.startswith(("-", "–", "—"), position):
            pieces.append(" ")
    line = _CMD_VARIABLE.sub(variable, "".join(pieces)).strip()
    if match := _CMD_SET.fullmatch(line):
        name, value = match[1] or match[3], match[2] or match[4]
        return (["export", f"{name}={value}"] if value else ["unset", name]), position
    return _split_as_windows_does(line.removeprefix("@")), position


def _split_as_windows_does(line: str) -> list[str]:
    words = _Words()
    quoted, just_closed = False, -1
    for piece in _ARGV.finditer(line):
        if piece["quote"]:
            pairs, is_escaped = divmod(len(piece["slashes"]), 2)
            is_doubled = piece.start("quote") == just_closed
            words.pieces.append("\\" * pairs + '"' * bool(is_escaped or is_doubled))
            if not is_escaped:
                quoted, just_closed = not quoted, piece.end() if quoted else -1
        elif piece[0].isspace() and not quoted:
            words.end()
        else:
            words.pieces.append(piece[0])
    if quoted:
        raise ShellError(UNCLOSED)
    words.end()
    return words.done


READERS: dict[Shell, Callable[[str, int, Scope], Read]] = {
    Shell.BASH: read_bash,
    Shell.POWERSHELL: read_powershell,
    Shell.CMD: read_cmd,
}
