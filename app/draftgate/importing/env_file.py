"""The files of variables that a service names."""

import io
from collections.abc import Iterator
from pathlib import Path

from dotenv.parser import parse_stream

from draftgate.errors import ConfigError
from draftgate.importing.expansion import expand
from draftgate.importing.scope import Scope

UNREADABLE = "the variables in {} cannot be read here (name a copy as a second file to import)"


def read_for_compose(path: Path, text: str, scope: Scope) -> dict[str, str]:
    """Values may use variables, those above them too, unless they are in single quotes."""
    own, found = scope.child({}), {}
    own.unresolved, own.borrowed = scope.unresolved, scope.borrowed
    for name, value, is_literal in _entries(path, text, scope):
        found[name] = value if is_literal else expand(value, own)
        own.set(name, found[name], export=False)
    return found


def read_for_systemd(path: Path, text: str, scope: Scope) -> dict[str, str]:
    lines = ("" if line.lstrip().startswith(";") else line for line in text.split("\n"))
    text = "\n".join(lines).replace("\\\n", "")
    return {name: value for name, value, _ in _entries(path, text, scope)}


def _entries(path: Path, text: str, scope: Scope) -> Iterator[tuple[str, str, bool]]:
    scope.spend(len(text))
    for entry in parse_stream(io.StringIO(text)):
        written = entry.original.string
        if entry.error:  # skipping it could drop a key
            line = entry.original.line + written[: -len(written.lstrip()) or None].count("\n")
            raise ConfigError(f"{path}:{line}: expected NAME=value, with any quote closed.")
        if entry.key is not None and entry.value is not None:
            yield entry.key, entry.value, written.partition("=")[2].lstrip().startswith("'")
