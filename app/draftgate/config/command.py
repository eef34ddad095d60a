"""A llama-server command as the config that `draftgate run` serves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from draftgate.config.environment import read_overrides
from draftgate.config.fields import as_list
from draftgate.config.load import dotted, validate
from draftgate.config.merge import settings_for
from draftgate.config.schema import Config
from draftgate.config.server_command import (
    ASSIGNMENT,
    WRAPPERS,
    ServerCommand,
    program_name,
    read_command,
)
from draftgate.config.values import split_arguments
from draftgate.config.yaml_file import KeyPath
from draftgate.errors import ConfigError


def config_from_command(
    argv: Sequence[str], environ: Mapping[str, str], cwd: Path
) -> tuple[Config, list[str]]:
    """The notices are the config's own `notices`."""
    overrides = read_overrides(environ, [cwd])
    inherited = {name: value for name, value in environ.items() if name.startswith("LLAMA_")}
    if "listen" in overrides.values:  # llama.cpp's images preset these
        inherited.pop("LLAMA_ARG_HOST", None)
        inherited.pop("LLAMA_ARG_PORT", None)
    command = _read_argv(list(argv), inherited)
    more_keys = as_list(overrides.values.get("api_keys", []))
    guarded = bool(more_keys or overrides.values.keys() & {"api_key_file", "allow_anonymous"})
    settings, notices = settings_for([command], cwd, guarded=guarded)
    if "api_keys" in settings:
        settings["api_keys"] += more_keys if isinstance(more_keys, list) else [more_keys]

    def locate(at: KeyPath) -> str:
        from_variable = at and at[0] in overrides.origins and at[0] not in settings
        return overrides.origins[str(at[0])] if from_variable else dotted(at)

    config = validate(overrides.values | settings | {"base_dir": cwd}, locate)
    config.add_notices(notices + overrides.notices)
    return config, config.notices


def _read_argv(argv: list[str], env: dict[str, str]) -> ServerCommand:
    if len(argv) == 1 and " -" in argv[0]:  # the whole command in quotes
        try:
            argv = split_arguments(argv[0])
        except ValueError:
            raise ConfigError("a quote in the command is never closed. Close it.") from None
    while argv and (argv[0] in ("--", "env") or ASSIGNMENT.fullmatch(argv[0])):
        name, equals, value = argv.pop(0).partition("=")
        env |= {name: value} if equals else {}
    if not argv:
        raise ConfigError("give a llama-server command, as in: llama-server -m model.gguf")
    program = program_name(argv[0])
    if program in WRAPPERS:
        raise ConfigError(f"put {program} and its options before draftgate; backends inherit them.")
    if program in ("docker", "podman"):
        raise ConfigError(
            f"draftgate launches llama-server itself, not through {program}. "
            "`draftgate import` turns this command into a config."
        )
    binary = None if argv[0].startswith("-") else argv.pop(0)
    return read_command(binary, argv, env)
