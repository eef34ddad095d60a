"""`$NAME` and `${NAME:-default}`, as bash and Compose both read them."""

import re

from draftgate.importing.scope import Scope

# With defaults that are themselves variables, three deep.
BRACED = r"\$\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]*+\})*+\})*+\}"
VARIABLE = rf"\$[A-Za-z_]\w*|{BRACED}"
_PARTS = re.compile(r"\$\{?(?P<name>\w+)(?:(?P<colon>:?)(?P<sign>[-=+?])(?P<word>.*?))?\}?")


def expand(text: str, scope: Scope) -> str:
    """`$$` is a dollar sign."""
    scope.spend(len(text))
    return re.sub(
        rf"\$\$|{VARIABLE}", lambda m: "$" if m[0] == "$$" else value_of(m[0], scope), text
    )


def value_of(written: str, scope: Scope) -> str:
    """What has no value here comes back as one word, and is recorded in the scope."""
    parts = _PARTS.fullmatch(written)
    if parts is None:
        return scope.leave(written)
    name, sign = parts["name"], parts["sign"]
    value = scope.get(name)
    is_set = bool(value) if parts["colon"] else value is not None
    if sign in ("-", "=") and not is_set:
        value = _word(parts["word"], scope)
        if sign == "=":
            scope.set(name, value, export=False)
    elif sign == "+" and value is not None:
        value = _word(parts["word"], scope) if is_set else ""
    elif value is None or (sign == "?" and not is_set):
        return scope.leave(f"${{{name}}}" if sign else written)
    return value


def _word(written: str, scope: Scope) -> str:
    unquoted = re.sub(r"""(?<!\S)(["'])(.*?)\1(?!\S)""", r"\2", written)
    for substitution in re.findall(r"\$\([^()]*+\)|`[^`]*+`", unquoted):
        scope.leave(substitution)
    return expand(unquoted, scope)
