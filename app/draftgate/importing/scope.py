"""The variables that pasted text sets and uses."""

import re
from collections.abc import Iterable, Mapping

from draftgate.config.text import MAX_BYTES
from draftgate.importing.control import CHANGE, Block
from draftgate.importing.invocation import WAY_OUT

MAX_VARIABLES = 500

# These are meant for the server, with or without `export`.
_FOR_THE_SERVER = re.compile(
    r"(CUDA|GGML|LLAMA|HIP|HSA|ROCR|OMP|HF|LD|DYLD|ONEAPI|VK|ZES)_.*|PATH", re.IGNORECASE
)
_UNREAD = re.compile(r"\$\(line:(\d+)\)")
# A default may itself be a variable, up to three deep.
_BRACED = r"\$\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]*+\})*+\})*+\}"
VARIABLE = rf"\$[A-Za-z_]\w*|{_BRACED}"
_PARTS = re.compile(r"\$\{?(?P<name>\w+)(?:(?P<colon>:?)(?P<sign>[-=+?])(?P<word>.*?))?\}?")

Guess = tuple[str, Block]  # a variable, and what would decide its value if the script ran


def is_for_the_server(name: str) -> bool:
    return bool(_FOR_THE_SERVER.fullmatch(name))


def why_unread(words: Iterable[str]) -> str | None:
    """The refusal, if one of these holds what `Scope.unread` gave."""
    found = next(filter(None, map(_UNREAD.search, words)), None)
    return found and (
        f"the command depends on code on line {found[1]} that is not understood, and nothing "
        f"pasted is run. {WAY_OUT}"
    )


class ShellError(ValueError):
    """The text cannot be read as a command. The message names the cause and the fix."""


class Scope:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.borrowed: list[str] = []  # names whose value came from the importing shell
        self.unresolved: list[str] = []  # text that only running it could give a value
        self.delays_expansion = False  # cmd fills in !NAME!
        self.takes_arguments = False  # the script uses its arguments, and none are known
        self.guesses: dict[str, list[Guess]] = {}  # what each variable's value rests on
        self.relied_on: list[Guess] = []  # by the statement being read
        self.line = 1  # of that statement
        self.environ = environ  # of whoever starts the script or the service
        self._values: dict[str, str] = {}
        self._exported: set[str] = set()
        self._used: set[str] = set()
        self._cleared: set[str] = set()
        self._root = self  # the text's first scope, which counts for all
        self._spent = 0
        self._inherits = True

    def child(self, env: Mapping[str, str]) -> "Scope":
        """The scope of a shell that is started with `env`."""
        child = self.apart(self.environ)
        child.borrowed, child.unresolved = list(self.borrowed), list(self.unresolved)
        child._inherits = self._inherits
        for name, value in env.items():
            child.set(name, value, export=True)
        return child

    def apart(self, environ: Mapping[str, str]) -> "Scope":
        """The scope of a service, which inherits nothing but the limit on expansion."""
        scope = Scope(environ)
        scope._root, scope._inherits = self._root, False
        return scope

    def set(self, name: str, value: str | None, *, export: bool) -> None:
        if value is not None:
            self._values[name] = value
        if export:
            self._exported.add(name)
        self._check_count()

    def unset(self, name: str) -> None:
        self._values.pop(name, None)
        self._cleared.add(name.upper())

    def spelling(self, name: str) -> str:
        """How this name was first written, since case does not count on Windows."""
        usual = name.upper() if is_for_the_server(name) else name
        return next((n for n in self._values if n.upper() == name.upper()), usual)

    def get(self, name: str, *, any_case: bool = False) -> str | None:
        if any_case and name not in self._values:
            name = next((n for n in self._values if n.upper() == name.upper()), name.upper())
        self.relied_on += self.guesses.get(name.upper(), ())
        value = self._values.get(name)
        if value is not None:
            self._used.add(name)
        elif name == "@" or name.isdigit():
            self.takes_arguments = True
        elif name.upper() in self._cleared:
            value = ""
        elif (value := self.environ.get(name)) is not None and name not in self.borrowed:
            self.borrowed.append(name)
        self.spend(len(value or "") + len(self.guesses.get(name.upper(), ())))
        return value

    def spend(self, characters: int) -> None:
        """Count expanded text, since a few variables that use each other could fill memory."""
        self._root._spent += characters
        if self._root._spent > MAX_BYTES:
            raise ShellError(f"variables expand to over {MAX_BYTES // 1024} KiB. Write them out")

    def leave(self, written: str) -> str:
        """Keep text that has no value here as it is written, and record it for a warning."""
        self.unresolved.append(written)
        self._check_count()
        return written

    def unread(self, line: int = 0) -> str:
        """Stands for a value that is not understood. A command that it reaches is refused."""
        return f"$(line:{line or self.line})"

    def _check_count(self) -> None:
        if max(len(self._values) + len(self.unresolved), len(self.guesses)) > MAX_VARIABLES:
            raise ShellError(f"there are over {MAX_VARIABLES} variables. Paste the commands alone")

    def enter(self, block: Block) -> None:
        """The block may or may not run, so each variable that it sets is a guess from here on."""
        for name in block.names:
            if block.kind == CHANGE:
                self._values[self.spelling(name)] = self.unread()
            else:
                self.guesses.setdefault(name.upper(), []).append((name, block))
        self._check_count()

    def values(self) -> dict[str, str]:
        return dict(self._values)

    def exported(self) -> dict[str, str]:
        """The server's variables, less those that only helped to write a command, such as KEY."""
        values = self._values.items()
        return {n: value for n, value in values if self._is_passed_on(n) and "\0" not in value}

    def inherited(self) -> dict[str, str]:
        """The importing shell's own settings for llama-server."""
        ours = ((k, v) for k, v in self.environ.items() if k.startswith("LLAMA_") and v)
        return {k: v for k, v in ours if self._inherits and k not in self._cleared}

    def exported_guesses(self) -> list[Guess]:
        passed_on = {name.upper() for name in self.exported()}
        return [
            guess
            for name, guesses in self.guesses.items()
            if name in passed_on or is_for_the_server(name)
            for guess in guesses
        ]

    def _is_passed_on(self, name: str) -> bool:
        is_unused_export = name in self._exported and name not in self._used
        return is_unused_export or is_for_the_server(name)


def expand(text: str, scope: Scope) -> str:
    """Fill in `$NAME` and `${NAME:-default}`, as bash and Compose do. `$$` is a dollar sign."""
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
