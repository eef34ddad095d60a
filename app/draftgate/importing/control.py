"""Finds the parts of a script that may run once, often or never. They are named, not followed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_BLOCKS = 1000
MAX_DEPTH = 32
CONDITION, LOOP, FUNCTION = "a condition", "a loop", "a function or a group"
INPUT, CHANGE, SUBSHELL = "an input", "a change in place", "a subshell"

# cmd's way to give a variable a default, which the reader does follow.
CMD_DEFAULT = (
    r"""@?if\s+(?:not\s+defined\s+(?P<undefined>\w+)|["\[]%(?P<empty>\w+)%["\]]\s*==\s*(?:""|\[\]))"""
    r'\s+(?=set\s+"?(?:(?P=undefined)|(?P=empty))=)'
)
_NOT_CODE = re.compile(
    r"""(?<!\S)\#.*|^[ \t]*+(?:::|@?rem\b).*|"[^"\n]*+"|(?<!\w)'[^'\n]*+'|\$\{[^{}\n]*+\}""",
    re.MULTILINE | re.IGNORECASE,
)
_KEYWORD = re.compile(
    r"""(?:^|[;&|({)]|\b(?:then|do|else)\b)[ \t]*+
        (?: (?P<opens>if|case|for|while|until|select)(?=[\s(])
          | (?P<closes>fi|esac|done)(?=[ \t]*+(?:$|[;&|<>)}])))""",
    re.MULTILINE | re.VERBOSE,
)
_CLOSED_BY = {"if": "fi", "case": "esac"}
_BRACKET = re.compile(r"[{}()]")
_CMD_LINE = re.compile(r"^[ \t]*+(@?(if|for)\s.*+)", re.MULTILINE | re.IGNORECASE)
_GOTO = re.compile(r"\bgoto[ \t]++:?(\S++)", re.IGNORECASE)
_LABEL = re.compile(r"^[ \t]*+:(\w++)", re.MULTILINE)
_CHAIN = re.compile(r"(?:&&|\|\|)(?:\s*+(?:\\\n|[^;\n])*+)")
_SUBSHELL = re.compile(r"(?:^|[;&|])[ \t]*+\((?!\()", re.MULTILINE)
_CHANGES = re.compile(
    r"""(?:^|[;&|]|\bwhile\b)[ \t]*+(?:IFS=\S*+[ ])?(?:read|mapfile|readarray)[ ](?P<read>[^;<\n]*+)
      | (?i:\bset[ ]+/p[ ]+"?(?P<asked>\w++))
      | (?i:\b(?:set[ ]+/a|printf[ ]-v|(?:set|new|clear|remove)-variable(?:[ ]-name)?)
        [ ]+["']?(?P<named>\w++))
      | (?:\(\(|\b(?:let|eval)[ ])[ "]*+(?P<computed>(?:\+\+|--)[A-Za-z_]\w*+|
          [A-Za-z_]\w*+(?=[ ]*+(?:[-+*/%]?=(?!=)|\+\+|--)))
      | ^[ \t]*+(?P<several>\$\w++(?:[ ]*+,[ ]*+\$\w++)++)[ ]*+=
      | (?<![\w$])(?P<element>\w++)\[[^\]\n]{0,80}\]\+?=
      | \$(?P<grown>\w++)(?:[ \t]*+[-+*/]=|\.(?i:add)\(|(?:\+\+|--)[ \t]*+(?:;|$))""",
    re.MULTILINE | re.VERBOSE,
)
_ASSIGNED = re.compile(
    r"(?<![\w%!-])([A-Za-z_]\w*+)\+?=(?!=)|\$(?:env:)?(\w++)[ \t]*+\+?=(?!=)"
    r"|\b(?:for|select|unset)[ ](\w++)|\$\{(\w++):?=",
    re.IGNORECASE,
)
# Each sets variables whose names the text does not show, so a key may be among them.
_LOADS_VARIABLES = re.compile(
    r"""(?:^|[;&|({]|\b(?:then|do|else)\b)[ \t]*+@?
        (?: (?:source|\.|(?i:call))[ ]++(?![^\n;&|]{0,300}?(?:\s--?[a-z]|[ ][\\^`]$))
            (?=\S{0,300}?[./\\$%:]|[\w-]++[ \t]*+(?:$|[;&|]))(?P<script>[^\s;&|]++)
          | export[ ]++"?[$`] | eval[ ]++"?(?:\$\(|`) | (?i:set)[ ]++"?%%)
      | (?i:SetEnvironmentVariable|\b(?:set|new)-item[ ][^\n]{0,40}?env:)""",
    re.MULTILINE | re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Block:
    start: int
    end: int
    line: int
    kind: str
    names: tuple[str, ...] = field(compare=False)  # of the variables that it sets
    is_chain: bool = False  # a subshell, or after && or ||: its commands are read as certain

    def __str__(self) -> str:
        return f"{self.kind} on line {self.line}"


def find_blocks(text: str, first_line: int, shell: str) -> list[Block]:
    """In order. A block counts only if it is closed, since a sentence may start with "if" too."""
    code = _NOT_CODE.sub(lambda match: " " * len(match[0]), text)
    spans = [*(_in_cmd(text, code) if shell == "cmd" else _by_keywords(code)), *_braces(code)]
    chains = [(*match.span(), CONDITION) for match in _CHAIN.finditer(code)]
    starts = (match.end() - 1 for match in _SUBSHELL.finditer(code) if shell == "bash")
    ends = _pairs(code, "()")
    chains += [(start, ends[start], SUBSHELL) for start in starts if start in ends]
    changes = [m for m in _CHANGES.finditer(text) if code[m.start() : m.end()].strip()]
    if len(spans) + len(chains) + len(changes) > MAX_BLOCKS:
        raise ValueError(f"there are over {MAX_BLOCKS} conditions and loops")
    if sum(end - start for start, end, _ in spans) > MAX_DEPTH * len(text):
        raise ValueError(f"conditions, loops and jumps are nested over {MAX_DEPTH} deep")

    def line(position: int) -> int:
        return first_line + text.count("\n", 0, position)

    def names(start: int, end: int) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map("".join, _ASSIGNED.findall(text, start, end))))

    blocks = [Block(a, b, line(a), kind, names(a, b)) for a, b, kind in spans]
    blocks += [Block(a, b, line(a), kind, names(a, b), is_chain=True) for a, b, kind in chains]
    for change in changes:
        start, end = change.span(change.lastgroup or 0)
        words = re.split(r"[\s$,]|\+\+|--", (code if change["read"] else text)[start:end])
        changed = tuple(filter(str.isidentifier, words))
        kind = INPUT if change.lastgroup in ("read", "asked") else CHANGE
        blocks.append(Block(start, start, line(start), kind, changed))
    return sorted(blocks, key=lambda block: block.start)


def loads_variables(text: str, first_line: int) -> tuple[int, str] | None:
    """The first line that sets variables unseen, as `source` does, and any script that it runs."""
    code = re.sub(r"(?im)^[ \t]*+(?:#|::|@?rem\b).*", "", text)
    if (found := _LOADS_VARIABLES.search(code)) is None:
        return None
    script = re.split(r"[/\\]", found["script"] or "")[-1].strip("\"'")
    return first_line + code.count("\n", 0, found.start()), script


def _by_keywords(code: str) -> Iterator[tuple[int, int, str]]:
    opened: dict[str, list[int]] = {"fi": [], "esac": [], "done": []}
    for word in _KEYWORD.finditer(code):
        if word["opens"]:
            opened[_CLOSED_BY.get(word["opens"], "done")].append(word.start("opens"))
        elif starts := opened[word["closes"]]:
            yield starts.pop(), word.end(), LOOP if word["closes"] == "done" else CONDITION


def _braces(code: str) -> Iterator[tuple[int, int, str]]:
    for start, end in _pairs(code, "{}").items():
        head = code[max(0, start - 200) : start].rstrip().rpartition("\n")[2].lower()
        if code[start - 1 : start] not in ("", " ", "\t", "\n", ")") and not head.endswith("else"):
            continue  # JSON, or a variable's name
        if re.search(r"\s--?[\w-]++$", head):
            continue  # a flag's value
        if re.search(r"\b(if|else|elseif|switch|catch)\b", head):
            yield start, end, CONDITION
        else:
            yield start, end, LOOP if re.search(r"\b(for|foreach|while|do)\b", head) else FUNCTION


def _pairs(code: str, brackets: str) -> dict[int, int]:
    pairs, opened = {}, []
    for bracket in _BRACKET.finditer(code):
        if bracket[0] == brackets[0]:
            opened.append(bracket.start())
        elif bracket[0] == brackets[1] and opened:
            pairs[opened.pop()] = bracket.end()
    return pairs


def _in_cmd(text: str, code: str) -> Iterator[tuple[int, int, str]]:
    ends = _pairs(code, "()")
    for found in _CMD_LINE.finditer(text):
        if not re.match(CMD_DEFAULT, found[1], re.IGNORECASE):
            start = end = found.start(1)
            # It runs to the end of a line that leaves no bracket open.
            while end < len(code) and code[end] != "\n":
                end = ends.get(end, end + 1)
            yield start, end, LOOP if found[2].lower() == "for" else CONDITION
    labels = {label[1].lower(): label.start() for label in _LABEL.finditer(code)}
    for jump in _GOTO.finditer(code):
        end = labels.get(jump[1].lower().rstrip(")"), len(code))
        if end > jump.end():
            yield jump.start(), end, "a goto"
