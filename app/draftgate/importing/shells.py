"""The words of one statement in bash or cmd, and what the PowerShell reader shares with them.

Each reader takes the text and a position, and returns the words and the next position. It drops
redirections, stops at a pipe or a separator, and spells assignments as bash does.
"""

import re
from collections.abc import Callable
from enum import StrEnum

from draftgate.config.fields import expand_home
from draftgate.importing.control import CMD_DEFAULT
from draftgate.importing.invocation import OWN_FOLDER
from draftgate.importing.scope import VARIABLE, Scope, ShellError, value_of

Read = tuple[list[str], int]


class Shell(StrEnum):
    BASH = "bash"
    POWERSHELL = "powershell"
    CMD = "cmd"


UNCLOSED = "a quote or a bracket is never closed. Close it, or name the shell with --shell"
_ASCII_QUOTES = str.maketrans("“”„‘’", '"""\'\'')
# The end of a line that goes on. A web page may add blanks to it, and a terminal a second prompt.
BREAK = r"[^\S\n]*+(?:\n(?:>>? (?=\s*+[-–—])|More\? )?|\Z)"
_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
SHARED = r"""
    (?P<gap>[^\S\n]+)
  | (?P<redirect>(?:(?<!\S)[\d*]|&)?(?:>>?|<)(?:&[\d-]|&?))
  | (?P<end>\n|[;|&]+)
  | (?<![^\s=])(?P<typographic>[“”„][^\n]*?[“”](?!\S)|[‘’][^\n]*?[‘’](?!\S))
  | (?<![^\s=])(?P<unclosed>[“”„‘’])
  | (?<!\S)(?P<comment>\#[^\n]*)
"""
_BASH_VARIABLE = rf"{VARIABLE}|\$[\d@*]|{_SUBSTITUTION}|`[^`]*+`"
_BASH_PIECES = rf"""(?P<joint>\\{BREAK}|(?<!\S)\\[^\S\n]++(?=[-\#]))
  | (?P<unread>[<>]\([^()\n]{{0,300}}+\)? | \$\[ | [\w./-]{{0,300}}+\{{[\w./-]*+,[\w./,-]*+\}})
  | {SHARED}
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
_OWN_FOLDER = re.compile(
    r"""\$\((?:cd[ ](?:--[ ])?"?\$\()?dirname[ ](?:--[ ])?"?
        (?:\$\((?:readlink[ ]-f|realpath)[ ]"?)?\$\{?(?:0|BASH_SOURCE(?:\[0\])?)\}?[")]*+
        (?:[^()]*&&[ ]*pwd(?:[ ]-P)?[ ]*\))?""",
    re.VERBOSE,
)
_ANSI_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_IN_BASH_QUOTES = re.compile(rf'\\(?P<escaped>[$`"\\])|\\\n|(?P<variable>{_BASH_VARIABLE})')


class Words:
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


def read_words(
    text: str, position: int, pieces: re.Pattern[str], expand: Callable[[str, str, Words], None]
) -> Read:
    words = Words()
    while position < len(text):
        piece = pieces.match(text, position)
        if piece is None or piece["unclosed"]:
            raise ShellError(UNCLOSED)
        position, kind = piece.end(), piece.lastgroup or ""
        if kind == "end":
            break
        if kind == "joint":
            # People leave out the space before a `\`, but never mean a flag to join the last word.
            if text.startswith(("-", "–", "—"), position):
                words.end()
        elif kind in ("gap", "newline", "comment", "redirect"):
            words.end()
            words.redirected |= kind == "redirect" and not re.search(r"&[\d-]$", piece[0])
        elif kind == "typographic":
            words.pieces.append(piece[0][1:-1].translate(_ASCII_QUOTES))
        elif kind in ("quoted", "variable", "ansi", "doubled", "expression", "unread"):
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
            return OWN_FOLDER
        if array := _WHOLE_ARRAY.fullmatch(written):
            value = scope.get(array[1] or array[2])
            return scope.leave(written) if value is None else value
        return value_of(written, scope).partition(BETWEEN_ITEMS)[0]

    def in_quotes(match: re.Match[str]) -> str:
        value = variable(match[0]) if match["variable"] else match["escaped"] or ""
        return value.replace(BETWEEN_ITEMS, " ")

    def expand(kind: str, written: str, words: Words) -> None:
        if kind == "unread":
            words.pieces.append(scope.unread())
        elif kind == "ansi":
            value = re.sub(r"\\([abfnrtv\\'\"]|x[0-7][0-9a-fA-F])", _unescape, written)
            words.pieces.append(scope.unread() if "\0" in value else value)  # no argument holds one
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
        return read_words(text, position, _BASH, expand)
    name = assignment["name"]
    if assignment["array"]:
        items, position = read_words(text, assignment.end(), _BASH_ARRAY, expand)
        if text[position - 1] != ")":
            raise ShellError(UNCLOSED)
        earlier = scope.get(name) if assignment["adds"] else None
        items = [earlier, *items] if earlier else items
        return [f"{name}={BETWEEN_ITEMS.join(map(expand_home, items))}"], position
    words, position = read_words(text, assignment.start("name"), _BASH, expand)
    if assignment["adds"]:
        words[0] = f"{name}={scope.get(name) or ''}{words[0].partition('=')[2]}"
    options = set(assignment["options"] or "")
    is_number = "i" in options and words[0].partition("=")[2].isdigit()
    if options & set("inlu") and not is_number:  # arithmetic, a reference, or a change of case
        words[0] = f"{name}={scope.unread()}"
    return ["export"] * ("x" in options) + words, position


def _unescape(match: re.Match[str]) -> str:
    return (
        chr(int(match[1][1:], 16)) if match[1][0] == "x" else _ANSI_ESCAPES.get(match[1], match[1])
    )


# cmd reads a line in three passes: %variables%, then its own marks, then the program's quoting.
_CMD_VARIABLE = re.compile(
    r"%(?:%|\*|~\w*?\d|(?<![^\s\"=]%)\d(?![\w%])|([A-Za-z_]\w*)%|\w++:[^%\s]{1,80}%)"
)
_DELAYED = re.compile(r"!([A-Za-z_]\w*+)(:[^!\s]{1,80})?!")
_CMD_DEFAULT = re.compile(CMD_DEFAULT, re.IGNORECASE)
_CMD_CD = re.compile(r'@?(?:cd|chdir|(pushd))\s+(?:/d\s+)?"?([^"]+)"?', re.IGNORECASE)
_CMD = re.compile(
    rf"""(?P<joint>\^{BREAK})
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
        fixed = {"%%": "%", "%*": "", "%~dp0": f"{OWN_FOLDER}\\"}.get(match[0])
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
        return [match[1] or "cd", match[2]], position
    return split_as_windows_does(line.removeprefix("@")), position


def split_as_windows_does(line: str) -> list[str]:
    words = Words()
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
