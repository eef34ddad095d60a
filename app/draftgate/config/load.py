"""From a file, the environment and the command line to a checked Config."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from draftgate.config.environment import SEARCH, read_overrides
from draftgate.config.schema import Config, Invalid, ModelConfig, ProfileConfig
from draftgate.config.text import nearest
from draftgate.config.yaml_file import KeyPath, read_yaml
from draftgate.errors import ConfigError

DEFAULT_PATH = Path("draftgate.yaml")
MAX_FAULTS_SHOWN = 10

_SECTIONS: dict[int, tuple[type[BaseModel], str]] = {  # by the length of a key's path
    1: (Config, "at the top level"),
    3: (ModelConfig, "under a model"),
    5: (ProfileConfig, "under a profile"),
}
_MAPPING = "expected `key: value` lines, indented below it"
_PLAINER = {
    "bool_parsing": "expected true or false",
    "bool_type": "expected true or false",
    "int_parsing": "expected a whole number",
    "int_type": "expected a whole number",
    "list_type": "expected a list, such as [a, b]",
    "dict_type": _MAPPING,
    "model_type": _MAPPING,
}


def load_config(
    path: Path, listen: str | None = None, environ: Mapping[str, str] | None = None
) -> Config:
    """`listen` wins over the environment, that over .env, and that over the file."""
    with suppress(OSError):  # reading the file names the cause
        if not path.exists():
            raise ConfigError(
                f"{path} does not exist. Name a config with --config, write one with "
                "`draftgate import`, or serve a command with `draftgate run llama-server ...`."
            )
    file = read_yaml(path)
    data = {} if file.data is None else file.data
    if not isinstance(data, dict):
        raise ConfigError(
            f"{path}:1: expected keys such as `models:`. "
            "To turn a llama-server command into a config, use `draftgate import`."
        )
    if "base_dir" in data:
        raise ConfigError(f"{file.where(['base_dir'])}: base_dir: unknown key. Remove it.")
    base_dir = path.absolute().parent
    overrides = read_overrides(os.environ if environ is None else environ, [Path.cwd(), base_dir])
    if overrides.values.pop(SEARCH, None):
        hint = "In a config, set search on the model."
        overrides.notices.append(f"{overrides.origins[SEARCH]} is for `draftgate run`. {hint}")
    if listen is not None:
        overrides.set("listen", listen, "--listen")

    def locate(at: KeyPath) -> str:
        if at and at[0] in overrides.origins:
            return overrides.origins[str(at[0])]
        return f"{file.where(at)}: {dotted(at)}"

    # `x-` keys hold YAML anchors, as in a Compose file.
    settings = {key: value for key, value in data.items() if not key.startswith("x-")}
    config = validate(settings | overrides.values | {"base_dir": base_dir}, locate)
    config.add_notices(overrides.notices)
    return config


def dotted(at: Sequence[str | int]) -> str:
    names = (part for part in at if isinstance(part, str))
    return ".".join(name[:80] if name.isprintable() else ascii(name[:80]) for name in names)


def validate(data: Mapping[str, Any], locate: Callable[[KeyPath], str] = dotted) -> Config:
    """Raises a ConfigError that has a line for each fault, starting with where it is."""
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        faults = error.errors(include_input=False, include_url=False)
    lines = [_describe(fault, locate) for fault in faults[:MAX_FAULTS_SHOWN]]
    if len(faults) > len(lines):
        lines.append(f"There are {len(faults) - len(lines)} more faults.")
    raise ConfigError("\n".join(lines))


def _describe(fault: ErrorDetails, locate: Callable[[KeyPath], str]) -> str:
    at = fault["loc"]
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, Invalid):
        at += cause.at
    if fault["type"] == "extra_forbidden":
        message = _unknown_key(at)
    else:
        at = at[:-1] if at[-1:] == ("[key]",) else at  # pydantic's mark of a fault in a name
        general = fault["msg"].replace("Input should be", "must be")
        message = str(cause) if cause else _PLAINER.get(fault["type"], general)
    return f"{locate(at)}: {message}{'' if message.endswith('?') else '.'}"


def _keys(section: type[BaseModel]) -> list[str]:
    return [key for key in section.model_fields if key != "base_dir"]


def _unknown_key(at: KeyPath) -> str:
    key, valid = str(at[-1]), _keys(_SECTIONS[len(at)][0])
    if close := nearest(key, valid, cutoff=0.8):
        return f"unknown key. Did you mean {close}?"
    for section, place in _SECTIONS.values():
        if key in _keys(section):
            return f"unknown key here. It belongs {place}, so check its indentation"
    if close := nearest(key, valid, cutoff=0.5):
        return f"unknown key. Did you mean {close}?"
    return f"unknown key. The keys here are {', '.join(valid)}"
