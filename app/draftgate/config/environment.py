"""Top-level keys set as DRAFTGATE_<KEY>, in the environment or in a .env file."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dotenv.parser import Binding, parse_stream
from dotenv.variables import parse_variables

from draftgate.config.schema import Config
from draftgate.config.text import nearest, read_text
from draftgate.config.yaml_file import parse_yaml
from draftgate.errors import ConfigError

PREFIX = "DRAFTGATE_"
SEARCH = "search"  # a model's key, which only a command takes from a variable
KEYS = [key for key in (*Config.model_fields, SEARCH) if key not in ("models", "base_dir")]
_COLLECTIONS = ("api_keys", "allowed_hosts", "cors_origins", "memory")


@dataclass
class Overrides:
    values: dict[str, Any] = field(default_factory=dict, repr=False)
    origins: dict[str, str] = field(default_factory=dict)  # where each key was set
    notices: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any, origin: str) -> None:
        self.values[key] = value
        self.origins[key] = origin


def read_overrides(environ: Mapping[str, str], folders: Iterable[Path]) -> Overrides:
    """The environment wins over any .env, and a later folder's .env over an earlier one's."""
    found = [
        entry
        for folder in dict.fromkeys(folders)
        # A virtual environment may have that name. Path.is_file raises in a folder that this user
        # may not enter, as after `sudo -u`.
        if os.path.isfile(folder / ".env")  # noqa: PTH113
        for entry in _read_dotenv(folder / ".env", environ)
    ]
    found += [(name, value, name) for name, value in environ.items()]
    # Compose passes an unset variable as an empty one.
    ours = {
        name[len(PREFIX) :].lower(): (value.strip(), origin)
        for name, value, origin in found
        if name.upper().startswith(PREFIX) and value.strip()
    }
    overrides = Overrides()
    # Values stay text, which the config's own fields read, so that it means the same as in a file.
    for key in (key for key in KEYS if key in ours):
        text, origin = ours.pop(key)
        is_flow = key in _COLLECTIONS and text.startswith(("[", "{"))
        overrides.set(key, parse_yaml(text, origin).data if is_flow else text, origin)
    for name, (_, origin) in ours.items():
        if meant := nearest(name, KEYS, cutoff=0.8):
            hint = f"Did you mean {PREFIX}{meant.upper()}?"
            overrides.notices.append(f"{origin} sets nothing. {hint}")
    return overrides


def _read_dotenv(path: Path, environ: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Each name, its value, and where it is set."""
    known = dict(environ)
    for line, entry, is_literal in dotenv_entries(read_text(path)):
        if entry.key is not None and entry.value is not None:
            value = entry.value
            if not is_literal:
                value = "".join(part.resolve(known) for part in parse_variables(value))
            known.setdefault(entry.key, value)
            yield entry.key, value, f"{path}:{line}: {entry.key}"
        elif (entry.error or entry.key) and PREFIX in entry.original.string.upper():
            # Skipping it could leave the gateway without its keys.
            raise ConfigError(f"{path}:{line}: expected NAME=value, with any quote closed.")


def dotenv_entries(text: str) -> Iterator[tuple[int, Binding, bool]]:
    """Each entry with its line, and whether its value is in single quotes.

    `dotenv_values` would skip a malformed line, and fill in variables inside single quotes.
    """
    for entry in parse_stream(io.StringIO(text)):
        written = entry.original.string  # with the blank lines above it
        line = entry.original.line + written[: -len(written.lstrip()) or None].count("\n")
        yield line, entry, written.partition("=")[2].lstrip().startswith("'")
