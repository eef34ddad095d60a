"""The words of one PowerShell statement.

A value is a string, a number, a variable, Join-Path or Resolve-Path. Any other is unread.
"""

import re

from draftgate.importing.invocation import OWN_FOLDER, is_relative, join_path
from draftgate.importing.scope import Scope
from draftgate.importing.shells import BREAK, SHARED, Read, Words, read_words


def _brackets(depth: int) -> str:
    inner = f"|{_brackets(depth - 1)}" if depth else ""
    return rf"""\((?:[^()'"]|'[^']*+'|"[^"]*+"{inner})*+\)"""


_BRACKETS = _brackets(3)
_NAME = r"\$(?:(?i:env|script|global):)?[A-Za-z_]\w*+|\$\{[^{}\n]*+\}"
_VARIABLE = rf"{_NAME}|\${_BRACKETS}"
_IN_QUOTES = rf'(?:\${_BRACKETS}|[^"`]|""|`.)*+'
_EXPRESSION = rf"\$?{_BRACKETS}(?:\.(?i:path|providerpath)\b)?+"
_PIECES = re.compile(
    rf"""(?P<joint>`{BREAK}|(?<!\S)(?:--%(?!\S)|<\#.*?(?:\#>|\Z))) | {SHARED}
  | '(?P<doubled>(?:[^']|'')*+)'
  | "(?P<quoted>{_IN_QUOTES})"
  | (?<![^\s=&])(?P<expression>{_EXPRESSION})(?![.\[])
  | (?<![^\s=&])(?P<unread>[@$]?{_BRACKETS} | @?\( | (?:{_NAME})(?=\.[A-Za-z]|\[))
  | (?P<variable>{_VARIABLE})
  | `(?P<escaped>.)
  | (?P<plain>[^\s"'`$;|&<>=]++|=|\$(?!\())""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED_PIECES = re.compile(rf'`(?P<escaped>.)|""|(?P<variable>{_VARIABLE})', re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_ONE_VALUE = re.compile(
    rf"""\s*+(?:'(?:[^']|'')*+'|"{_IN_QUOTES}"|[“”„‘’][^\n]*[“”‘’]|{_NAME}|{_EXPRESSION}
        |-?(?:\d++(?:\.\d++)?|\.\d++))\s*+(?:\#.*|[;}}]\s*)?""",
    re.VERBOSE | re.DOTALL,
)
_PATH_CALL = re.compile(r"\s*+(join|resolve)-path\s[^|]*+", re.IGNORECASE)
_SCRIPT_FOLDER = re.compile(
    r"""\s*+split-path(?:[ ]-parent|[ ]-path)*+
        [ ]\$(?:pscommandpath|myinvocation\.mycommand\.(?:path|definition))(?:[ ]-parent)?[\s;]*""",
    re.IGNORECASE | re.VERBOSE,
)
_ASSIGNMENT = re.compile(
    rf"""(?:\[[\w.]++(?:\[\]|{_BRACKETS})?\][^\S\n]*+)*+  # types and attributes
        \$\{{?(?:(?P<env>env:)|script:|global:)?(?P<name>\w++)\}}?
        [^\S\n]*+(?P<adds>(?(env)\+?))=[^\S\n]*+""",
    re.IGNORECASE | re.VERBOSE,
)
_REMOVAL = re.compile(r"""remove-item +(?:-path +)?["']?env:\\?(\w+)""", re.IGNORECASE)
_CALL = re.compile(r"[&.][^\S\n]+|&(?=[\"'$.(])")
_COMMENT = re.compile(r"(?<!\S)<#.*?(?:#>|\Z)", re.DOTALL)
_PARAM = re.compile(r"^[ \t]*+(?:\[[^\n]{0,80}\][ \t]*+)?param\s*+\(", re.IGNORECASE | re.MULTILINE)
_PARAM_PIECES = re.compile(rf"""#[^\n]*+|'[^']*+'|"[^"]*+"|{_BRACKETS}|[,)]""")


def as_statements(text: str, scope: Scope) -> str:
    """Turn the defaults of `param()` into assignments, and blank block comments. No line moves."""

    def blank(match: re.Match[str]) -> str:
        return re.sub(r"\S", " ", match[0])

    text = _COMMENT.sub(blank, text)
    if (param := _PARAM.search(text)) is None:
        return text
    scope.takes_arguments = True
    characters = [*text[: param.start()], *blank(param), *text[param.end() :]]
    for piece in _PARAM_PIECES.finditer(text, param.end()):
        if piece[0] in (",", ")"):
            characters[piece.start()] = ";"
        if piece[0] == ")":
            break
    return "".join(characters)


def read_powershell(text: str, position: int, scope: Scope) -> Read:
    if removal := _REMOVAL.match(text, position):
        return ["unset", scope.spelling(removal[1])], _words(text, position, scope)[1]
    assignment = _ASSIGNMENT.match(text, position)
    start = assignment or _CALL.match(text, position)
    words, end = _words(text, start.end() if start else position, scope)
    if assignment is None:
        return [scope.unread() if _is_splat(word, text) else word for word in words], end
    name = scope.spelling(assignment["name"])
    earlier = assignment["adds"] and _variable(f"${name}", scope)
    value = _value(text[assignment.end() : end], words, scope)
    return ["export"] * bool(assignment["env"]) + [f"{name}={earlier}{value}"], end


def _words(text: str, position: int, scope: Scope) -> Read:
    def in_quotes(match: re.Match[str]) -> str:
        escaped = match["escaped"] or '"'
        return _variable(match[0], scope) if match["variable"] else _ESCAPES.get(escaped, escaped)

    def expand(kind: str, written: str, words: Words) -> None:
        if kind == "doubled":
            words.pieces.append(written.replace("''", "'"))
        elif kind == "quoted":
            words.pieces.append(_QUOTED_PIECES.sub(in_quotes, written))
        else:
            words.pieces.append(scope.unread() if kind == "unread" else _variable(written, scope))

    return read_words(text, position, _PIECES, expand)


def _variable(written: str, scope: Scope) -> str:
    """The value of a variable, or of an expression in brackets."""
    if written.startswith(("(", "$(")):
        inner, _, member = written.partition("(")[2].rpartition(")")
        words, end = _words(inner, 0, scope)
        is_read = end == len(inner) and (not member or "resolve-path" in inner.lower())
        return _value(inner, words, scope) if is_read else scope.unread()
    if written.lower() == "$psscriptroot":
        return OWN_FOLDER
    match = re.fullmatch(r"\$\{?(?:env:|script:|global:)?(\w+)\}?", written, re.IGNORECASE)
    value = scope.get(match[1], any_case=True) if match else None
    return scope.leave(written) if value is None else value


def _value(written: str, words: list[str], scope: Scope) -> str:
    if len(words) == 1 and _ONE_VALUE.fullmatch(written):
        return words[0]
    if _SCRIPT_FOLDER.fullmatch(written):
        return OWN_FOLDER
    call = _PATH_CALL.fullmatch(written)
    named = ("-path", "-literalpath"), ("-childpath",)
    parts: list[str] = []
    for word in words[1:]:
        if len(parts) > 1 or word.lower() not in named[len(parts)]:
            parts.append(word)
    if not call or not parts or any(re.search(r"^-|[*?,]", part) for part in parts):
        return scope.unread()
    if call[1].lower() == "resolve":
        here = scope.values().get("PWD", OWN_FOLDER)
        return join_path(here, parts[0]) if len(parts) == 1 else scope.unread()
    path, *children = parts
    for child in (child.lstrip("/\\") for child in children):
        path = join_path(path, child) if is_relative(child) else scope.unread()
    return path


def _is_splat(word: str, text: str) -> bool:
    """`@name`, which passes the items of an array."""
    return bool(re.fullmatch(r"@\w+", word)) and f"${word[1:]}".lower() in text.lower()
