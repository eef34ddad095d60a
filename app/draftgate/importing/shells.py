"""The words of one statement in bash, PowerShell or cmd.

Each reader takes the text and a position, and returns the words and the next position. It drops
redirections, stops at a pipe or a separator, and spells assignments as bash does.
"""

import re
from collections.abc import Callable
from enum import StrEnum

from draftgate.config.fields import expand_home
from draftgate.importing.control import CMD_DEFAULT
from draftgate.importing.expansion import VARIABLE, value_of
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
_BASH_VARIABLE = rf"{VARIABLE}|\$[\d@*]|{_SUBSTITUTION}|`[^`]*+`"
_BASH_PIECES = rf"""(?P<joint>\\{_BREAK}|(?<!\S)\\[^\S\n]++(?=[-\#])) | {_SHARED}
  | (?<![^\s=])(?P<windows>(?:[A-Za-z]:|\.\.?)\\[^\s"';|&<>]++)
  | '(?P<literal>[^']*+)'
  | \$'(?P<ansi>(?:[^'\\]|\\.)*+)'
  | "(?P<quoted>(?:{_SUBSTITUTION}|[^"\\]|\\.)*+)"
  | (?P<variable>{_BASH_VARIABLE})
  | \\(?P<escaped>.)
  | (?P<plain>[^\s"'`\\$;|&<>=)]++|[=)]|\$(?!\())"""
_BASH = re.compile(_BASH_PIECES, re.VERBOSE | re.DOTALL)
# Inside an array a line's end is a gap, and the bracket ends it.
_BASH_ARRAY = re.compile(
    _BASH_PIECES.replace(r"(?P<end>\n|[;|&]+)", r"(?P<end>\))|(?P<newline>\n)"),
    re.VERBOSE | re.DOTALL,
)
_DECLARATION = r"(?:(?:local|declare|typeset|readonly)(?P<options>(?: +-\w+)*+) +)"
_BASH_ASSIGNMENT = re.compile(
    rf"{_DECLARATION}?(?P<name>[A-Za-z_]\w*+)(?P<adds>\+?)=(?P<array>\()?"
)
_WHOLE_ARRAY = re.compile(r"\$\{(\w+)\[[@*]\]\}|\$\{(\w+)\[@\]:?\+\"?\$\{\2\[@\]\}\"?\}")
BETWEEN_ITEMS = "\0"  # of an array, which is kept as one value. No text holds this.
# Relative paths start at the config's folder, so that stands for the script's own.
_OWN_FOLDER = re.compile(
    r"""\$\((?:cd[ ](?:--[ ])?"?\$\()?dirname[ ](?:--[ ])?"?
        (?:\$\((?:readlink[ ]-f|realpath)[ ]"?)?\$\{?(?:0|BASH_SOURCE(?:\[0\])?)\}?[")]*+
        (?:[^()]*&&[ ]*pwd(?:[ ]-P)?[ ]*\))?""",
    re.VERBOSE,
)
_ANSI_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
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
        assigned = self.pieces[1:2] == ["="] and self.pieces[0].removesuffix("+").isidentifier()
        for index, part in enumerate([text] if assigned else re.split(r"[\s\0]+", text)):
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
        elif kind in ("gap", "newline", "comment", "redirect"):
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
        if written in ("$@", "$*", "${@}"):  # a script's own arguments
            return scope.get("@") or ""
        if written.startswith("`#"):  # how people comment on a line that goes on
            return ""
        if _OWN_FOLDER.fullmatch(written):
            return "."
        if array := _WHOLE_ARRAY.fullmatch(written):
            value = scope.get(array[1] or array[2])
            return scope.leave(written) if value is None else value
        return value_of(written, scope).partition(BETWEEN_ITEMS)[0]

    def in_quotes(match: re.Match[str]) -> str:
        value = variable(match[0]) if match["variable"] else match["escaped"] or ""
        return value.replace(BETWEEN_ITEMS, " ")

    def expand(kind: str, written: str, words: _Words) -> None:
        if kind == "ansi":
            words.pieces.append(re.sub(r"\\([abfnrtv\\'\"]|x[0-7][0-9a-fA-F])", _unescape, written))
        elif kind == "quoted" and "@" in written and re.fullmatch(_BASH_VARIABLE, written):
            items = variable(written)
            for index, item in enumerate(items.split(BETWEEN_ITEMS) if items else ()):
                if index:
                    words.end()
                words.pieces.append(item)
        elif kind == "quoted":
            words.pieces.append(_IN_BASH_QUOTES.sub(in_quotes, written))
        elif (value := variable(written)) == written:
            words.pieces.append(written)
        else:
            words.add_split(value)

    assignment = _BASH_ASSIGNMENT.match(text, position)
    if assignment is None:
        return _read(text, position, _BASH, expand)
    name = assignment["name"]
    if assignment["array"]:
        items, position = _read(text, assignment.end(), _BASH_ARRAY, expand)
        if text[position - 1] != ")":
            raise ShellError(UNCLOSED)
        earlier = scope.get(name) if assignment["adds"] else None
        items = [earlier, *items] if earlier else items
        return [f"{name}={BETWEEN_ITEMS.join(map(expand_home, items))}"], position
    words, position = _read(text, assignment.start("name"), _BASH, expand)
    if assignment["adds"]:
        words[0] = f"{name}={scope.get(name) or ''}{words[0].partition('=')[2]}"
    return ["export"] * ("x" in (assignment["options"] or "")) + words, position


def _unescape(match: re.Match[str]) -> str:
    return (
        chr(int(match[1][1:], 16)) if match[1][0] == "x" else _ANSI_ESCAPES.get(match[1], match[1])
    )


def read_powershell(text: str, position: int, scope: Scope) -> Read:
    def variable(written: str) -> str:
        if written.lower() == "$psscriptroot":
            return "."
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
        return [scope.leave(w) if _is_splat(w, text) else w for w in words], position
    name = scope.spelling(assignment[2])
    written = text[assignment.end() : position].strip()
    is_value = len(words) == 1 and not re.search(r"^[@(\[]|^[A-Za-z]+-\w+$|,$|[\"'],", written)
    value = words[0] if is_value else scope.leave(f"${name}")
    return ["export"] * bool(assignment[1]) + [f"{name}={value}"], position


def _is_splat(word: str, text: str) -> bool:
    """`@name`, which passes the items of an array."""
    return bool(re.fullmatch(r"@\w+", word)) and f"${word[1:]}".lower() in text.lower()


# cmd reads a line in three passes: %variables%, then its own marks, then the program's quoting.
_CMD_VARIABLE = re.compile(
    r"%(?:%|\*|~\w*?\d|(?<![^\s\"=]%)\d(?![\w%])|([A-Za-z_]\w*)%|\w++:[^%\s]{1,80}%)"
)
_DELAYED = re.compile(r"!([A-Za-z_]\w*+)(:[^!\s]{1,80})?!")
_CMD_DEFAULT = re.compile(CMD_DEFAULT, re.IGNORECASE)
_CMD_CD = re.compile(r'@?(?:cd|chdir|pushd)\s+(?:/d\s+)?"?([^"]+)"?', re.IGNORECASE)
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
        scope.takes_arguments |= match[0] == "%*"
        value = scope.get(match[1], any_case=True) if match[1] else fixed
        return scope.leave(match[0]) if value is None else value

    def delayed(match: re.Match[str]) -> str:
        value = None if match[2] else scope.get(match[1], any_case=True)
        if value is None:  # where nothing turned it on, this is text
            return scope.leave(match[0]) if scope.delays_expansion else match[0]
        return value

    default = _CMD_DEFAULT.match(text, position)
    position = default.end() if default else position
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
    if default and scope.get(default["undefined"] or default["empty"], any_case=True):
        return [], position
    line = _DELAYED.sub(delayed, _CMD_VARIABLE.sub(variable, "".join(pieces))).strip()
    if match := _CMD_SET.fullmatch(line):
        name, value = scope.spelling(match[1] or match[3]), match[2] or match[4]
        return (["export", f"{name}={value}"] if value else ["unset", name]), position
    if match := _CMD_CD.fullmatch(line):  # which reads its own quotes, with no escapes
        return ["cd", match[1]], position
    return split_as_windows_does(line.removeprefix("@")), position


def split_as_windows_does(line: str) -> list[str]:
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
