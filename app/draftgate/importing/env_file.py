"""The files of variables that a service names."""

from collections.abc import Iterator
from pathlib import Path

from draftgate.config.environment import dotenv_entries
from draftgate.errors import ConfigError
from draftgate.importing.scope import Scope, expand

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
    for line, entry, is_literal in dotenv_entries(text):
        if entry.error:  # skipping it could drop a key
            raise ConfigError(f"{path}:{line}: expected NAME=value, with any quote closed.")
        if entry.key is not None and entry.value is not None:
            yield entry.key, entry.value, is_literal
