"""The variables that pasted text sets and uses."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from draftgate.config.text import MAX_BYTES
from draftgate.importing.control import CHANGE, Block
from draftgate.importing.invocation import WAY_OUT

MAX_VARIABLES = 500

# These are meant for the server, with or without `export`.
_FOR_THE_SERVER = re.compile(
    r"(CUDA|GGML|LLAMA|HIP|HSA|ROCR|OMP|HF|LD|DYLD|ONEAPI|VK|ZES)_.*|PATH", re.IGNORECASE
)
_UNREAD = re.compile(r"\$\(line:(\d+)\)")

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


@dataclass
class _Spent:
    characters: int = 0


class Scope:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.borrowed: list[str] = []  # names whose value came from the importing shell
        self.unresolved: list[str] = []  # text that only running it could give a value
        self.delays_expansion = False  # cmd's !NAME!
        self.takes_arguments = False  # it asked for some, and none are known
        self.guesses: dict[str, list[Guess]] = {}  # what each variable's value rests on
        self.relied_on: list[Guess] = []  # by the statement being read
        self.line = 1  # of that statement
        self._environ = environ
        self._values: dict[str, str] = {}
        self._exported: set[str] = set()
        self._used: set[str] = set()
        self._cleared: set[str] = set()
        self._spent = _Spent()
        self._inherits = True

    def child(self, env: Mapping[str, str]) -> "Scope":
        """Of a shell that is started with `env`."""
        child = self.apart(self._environ)
        child.borrowed, child.unresolved = list(self.borrowed), list(self.unresolved)
        child._inherits = self._inherits
        for name, value in env.items():
            child.set(name, value, export=True)
        return child

    def apart(self, environ: Mapping[str, str]) -> "Scope":
        """Of a service, which inherits nothing. Only the limit on expansion is shared."""
        scope = Scope(environ)
        scope._spent, scope._inherits = self._spent, False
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
        """Of a name on Windows, where case does not count."""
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
        elif (value := self._environ.get(name)) is not None and name not in self.borrowed:
            self.borrowed.append(name)
        self.spend(len(value or "") + len(self.guesses.get(name.upper(), ())))
        return value

    def spend(self, characters: int) -> None:
        self._spent.characters += characters
        if self._spent.characters > MAX_BYTES:
            raise ShellError(f"variables expand to over {MAX_BYTES // 1024} KiB. Write them out")

    def leave(self, written: str) -> str:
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
        """Whatever it assigns is a guess from here on, read or not."""
        for name in block.names:
            if block.kind == CHANGE:
                self._values[self.spelling(name)] = self.unread()
            else:
                self.guesses.setdefault(name.upper(), []).append((name, block))
        self._check_count()

    def values(self) -> dict[str, str]:
        return dict(self._values)

    def exported(self) -> dict[str, str]:
        """Without those that only served to spell a command, such as MODEL or KEY."""
        values = self._values.items()
        return {n: value for n, value in values if self._is_passed_on(n) and "\0" not in value}

    def inherited(self) -> dict[str, str]:
        """The importing shell's own settings for llama-server."""
        ours = ((k, v) for k, v in self._environ.items() if k.startswith("LLAMA_") and v)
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
