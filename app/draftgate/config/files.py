"""The binaries and files that a config names."""

import os
import re
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from draftgate.config.fields import expand_home
from draftgate.config.schema import Config
from draftgate.config.text import nearest
from draftgate.engine.args import flags
from draftgate.engine.process.binary import SUBCOMMANDS, Program
from draftgate.errors import ConfigError
from draftgate.notices import WARNING

MOST_SPACES = 32
_INPUTS = flags.WEIGHTS + flags.ADAPTERS + flags.OTHER_INPUTS


def find_program(command: str, base_dir: Path, search_path: str | None = None) -> Program:
    """A binary's name or path, which may hold spaces, and then any words, as in `llama serve`."""
    readings: list[tuple[str, tuple[str, ...]]] = [(command, ())] + [
        (command[: gap.start()], tuple(command[gap.end() :].split()))
        for gap in reversed(list(islice(re.finditer(" +", command), MOST_SPACES)))
    ]
    faults: list[ConfigError] = []
    for name, words in readings:
        try:
            return Program(_find_binary(_unquoted(name), base_dir, search_path), words)
        except ConfigError as fault:
            # Of `llama serve` it is `llama` that is missing. Of any other, the whole name.
            is_subcommand = len(words) == 1 and words[0] in SUBCOMMANDS
            faults.insert(0 if is_subcommand else len(faults), fault)
    raise faults[0]


def _unquoted(name: str) -> str:
    return name[1:-1] if re.fullmatch(r"""(["']).*\1""", name) else name


def _find_binary(name: str, base_dir: Path, search_path: str | None) -> Path:
    """A bare name is looked up on PATH, as a shell would. A path starts at `base_dir`."""
    name = expand_home(name)
    path = base_dir / name
    is_bare = os.sep not in name and "/" not in name
    if found := (is_bare and shutil.which(name, path=search_path)) or shutil.which(path):
        return Path(found).absolute()
    if os.path.isfile(path):  # noqa: PTH113 (Path raises on a name that is too long)
        raise ConfigError(f"{path} is not executable. Run chmod +x on it.")
    raise ConfigError(
        f"the binary {name} is not on PATH. Install llama.cpp, or give the binary's full path."
        if is_bare
        else f"the binary {path} does not exist. Give the path of the llama-server file itself."
    )


def binary_of(config: Config, model: str, profile: str) -> Program:
    settings = config.models[model]
    name = settings.profiles[profile].llama_server or settings.llama_server or config.llama_server
    return find_program(name, config.base_dir, config.env_of(model, profile).get("PATH"))


def missing_files(config: Config, model: str, profile: str) -> Iterator[tuple[str, str]]:
    """The cause and the fix for each file that this profile names and that is not there."""
    for flag, name in config.args_of(model, profile).inputs(*_INPUTS):
        path = config.base_dir / name
        if os.path.isdir(path):  # noqa: PTH112
            yield f"{flag} {path} is a folder.", "Name the file itself."
        elif not os.path.exists(path):  # noqa: PTH110
            yield f"{flag} {path} does not exist.", _fix_for(path, name, config.base_dir)
        elif not os.access(path, os.R_OK):
            yield f"{flag} {path} cannot be read.", "Give this user read access to it."


def _fix_for(path: Path, written: str, base_dir: Path) -> str:
    try:
        beside = [entry.name for entry in path.parent.iterdir() if entry.name != path.name]
    except OSError:
        beside = []
    if close := nearest(path.name, beside[:2000], cutoff=0.8):
        return f"Did you mean {close}?"
    start = "" if Path(written).is_absolute() else f" Relative paths start at {base_dir}."
    return f"Correct the path, or download the file.{start}"


def check_files(config: Config) -> list[str]:
    """Name every missing binary and file at once, before anything starts.

    A model that is loaded on demand may lack a file for now, as long as another can serve.
    Returns the warnings of that.
    """
    faults: dict[str, str] = {}
    lacking, is_fatal = set(), False
    for model, profile in config.launched():
        try:
            binary_of(config, model, profile)
        except ConfigError as error:
            faults.setdefault(str(error), model)
            is_fatal = True
        for cause, fix in missing_files(config, model, profile):
            faults.setdefault(f"{cause} {fix}", model)
            lacking.add(model)
    lines = [f"{model}: {fault}" for fault, model in faults.items()]
    if is_fatal or lacking == set(config.models) or any(config.models[m].preload for m in lacking):
        raise ConfigError("\n".join(lines))
    return [f"{WARNING}{line}" for line in lines]
