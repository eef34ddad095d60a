"""Top-level keys set as DRAFTGATE_<KEY>, in the environment or in a .env file."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables
from pydantic import create_model
from pydantic_settings import BaseSettings, EnvSettingsSource

from draftgate.config.schema import Config
from draftgate.config.text import nearest, read_text
from draftgate.config.yaml_file import parse_yaml
from draftgate.errors import ConfigError

PREFIX = "DRAFTGATE_"
SEARCH = "search"  # a model's key, which only a command takes from a variable
KEYS = [key for key in (*Config.model_fields, SEARCH) if key not in ("models", "base_dir")]
_COLLECTIONS = ("api_keys", "allowed_hosts", "cors_origins", "memory")

# Text only: the config's own fields do the reading, so that a value means the same everywhere.
_AS_TEXT: dict[str, Any] = dict.fromkeys(KEYS, (str | None, None))
_Variables = create_model("_Variables", __base__=BaseSettings, **_AS_TEXT)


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
        if (folder / ".env").is_file()  # a virtual environment may have that name
        for entry in _read_dotenv(folder / ".env", environ)
    ]
    found += [(name, value, name) for name, value in environ.items()]
    # Compose passes an unset variable as an empty one.
    ours = {
        name.lower(): (value.strip(), origin)
        for name, value, origin in found
        if name.upper().startswith(PREFIX) and value.strip()
    }
    source = EnvSettingsSource(_Variables, env_prefix=PREFIX)
    source.env_vars = {name: value for name, (value, _) in ours.items()}
    overrides = Overrides()
    for key, text in source().items():
        origin = ours.pop(PREFIX.lower() + key)[1]
        is_flow = key in _COLLECTIONS and text.startswith(("[", "{"))
        overrides.set(key, parse_yaml(text, origin).data if is_flow else text, origin)
    for name, (_, origin) in ours.items():
        if meant := nearest(name[len(PREFIX) :], KEYS, cutoff=0.8):
            hint = f"Did you mean {PREFIX}{meant.upper()}?"
            overrides.notices.append(f"{origin} sets nothing. {hint}")
    return overrides


def _read_dotenv(path: Path, environ: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Not left to pydantic-settings, which skips a malformed line and expands single quotes."""
    known = dict(environ)
    for entry in parse_stream(io.StringIO(read_text(path))):
        written = entry.original.string
        line = entry.original.line + written[: -len(written.lstrip()) or None].count("\n")
        if entry.key is not None and entry.value is not None:
            value = entry.value
            if not written.partition("=")[2].lstrip().startswith("'"):
                value = "".join(part.resolve(known) for part in parse_variables(value))
            known.setdefault(entry.key, value)
            yield entry.key, value, f"{path}:{line}: {entry.key}"
        elif (entry.error or entry.key) and PREFIX in written.upper():
            # Skipping it could leave the gateway without its keys.
            raise ConfigError(f"{path}:{line}: expected NAME=value, with any quote closed.")
