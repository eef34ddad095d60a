"""A llama-server command as the config that `draftgate run` serves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from draftgate.config.environment import SEARCH, read_overrides
from draftgate.config.fields import as_list
from draftgate.config.files import find_program
from draftgate.config.load import dotted, validate
from draftgate.config.merge import settings_for
from draftgate.config.router_command import read_router
from draftgate.config.schema import Config
from draftgate.config.server_command import (
    ASSIGNMENT,
    WRAPPERS,
    ServerCommand,
    program_name,
    read_command,
)
from draftgate.config.text import read_text
from draftgate.config.values import split_arguments
from draftgate.config.yaml_file import KeyPath
from draftgate.engine.args import flags
from draftgate.engine.args.config_ini import SYSTEM_CONFIG, read_settings
from draftgate.engine.args.launch import default_port
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.variables import lift_variables
from draftgate.engine.process.binary import SUBCOMMANDS, BinaryInfo, inspect_binary
from draftgate.errors import ConfigError, DraftgateError


def config_from_command(
    argv: Sequence[str], environ: Mapping[str, str], cwd: Path, *, listens: bool = True
) -> tuple[Config, list[str]]:
    """The notices are the config's own `notices`. Unless it `listens`, its address is ignored."""
    overrides = read_overrides(environ, [cwd])
    inherited = {name: value for name, value in environ.items() if name.startswith("LLAMA_")}
    if "listen" in overrides.values:  # llama.cpp's images preset these
        inherited.pop("LLAMA_ARG_HOST", None)
        inherited.pop("LLAMA_ARG_PORT", None)
    binary, tokens, env = _split(list(argv), inherited)
    info = _inspect(binary or overrides.values.get("llama_server", "llama-server"), env, cwd)
    beneath, notices = _from_config_files(info, env)
    if router := read_router(tokens, env, cwd.joinpath, sees_cache=not beneath.names_a_model()):
        notices += router.notices
        commands = router.commands(lambda own, env: read_command(binary, own.tokens, env, beneath))
    else:
        commands = [read_command(binary, tokens, env, beneath)]
    commands = [as_the_binary_runs(command, info) for command in commands]
    if not listens:
        commands = [replace(command, host=None, port=None) for command in commands]
    more_keys = as_list(overrides.values.get("api_keys", []))
    guarded = bool(more_keys or overrides.values.keys() & {"api_key_file", "allow_anonymous"})
    placed = "listen" in overrides.values or not listens
    settings, more_notices = settings_for(commands, cwd, guarded=guarded, placed=placed)
    if "api_keys" in settings:
        settings["api_keys"] += more_keys if isinstance(more_keys, list) else [more_keys]
    for key in overrides.values.keys() & {"cors_origins", *commands[0].top_keys}:
        settings.pop(key, None)  # it is the gateway's own setting, so it wins
    if SEARCH in overrides.values:
        search = overrides.values.pop(SEARCH)
        for model in settings["models"].values():
            model[SEARCH] = search

    def locate(at: KeyPath) -> str:
        at = at[-1:] if at[-1:] == (SEARCH,) else at
        from_variable = at and at[0] in overrides.origins and at[0] not in settings
        return overrides.origins[str(at[0])] if from_variable else dotted(at)

    config = validate(overrides.values | settings | {"base_dir": cwd}, locate)
    config.add_notices(notices + more_notices + overrides.notices)
    config.note_typed(commands[0].taken_over)
    return config, config.notices


def as_the_binary_runs(command: ServerCommand, info: BinaryInfo) -> ServerCommand:
    """With what this build does unasked spelled out: its port, and any drafter."""
    args, unasked = command.args, info.default_spec_types
    if unasked and not (args.drafts() or args.has("--spec-type", "--no-spec-type")):
        args += LlamaArgs(["--spec-type", ",".join(unasked)])
    return replace(command, args=args, usual_port=default_port(args, info))


def _inspect(binary: str, env: Mapping[str, str], cwd: Path) -> BinaryInfo:
    """A binary that cannot be asked is reported later, with whatever else is missing."""
    try:
        passed_on = lift_variables(LlamaArgs(), env)[1]
        return inspect_binary(find_program(binary, cwd, env.get("PATH")), passed_on)
    except DraftgateError:
        return BinaryInfo()


def _from_config_files(info: BinaryInfo, env: Mapping[str, str]) -> tuple[LlamaArgs, list[str]]:
    """The user's config.ini, which the bare server would read and the backends do not."""
    settings, notices = LlamaArgs(), []
    overruled = [flag for name, flag in info.variables.items() if env.get(name)]
    for path in (path for path in info.config_files if path != SYSTEM_CONFIG):
        try:
            found, skipped = read_settings(read_text(path), info)
        except ValueError as error:
            raise ConfigError(f"{path}: {error}. Correct it.") from None
        found = found.without(*overruled)
        settings += found.without(*flags.UNSUPPORTED)
        notices.append(f"{path} is honoured, as llama-server would.")
        notices += [f"{key} in {path} is skipped: it is no flag of this server." for key in skipped]
        notices += [
            f"{option.flag} in {path} is left out: {flags.UNSUPPORTED[option.name]}."
            for option in found.only(*flags.UNSUPPORTED).options
        ]
    return settings, notices


def _split(argv: list[str], env: dict[str, str]) -> tuple[str | None, list[str], dict[str, str]]:
    """The program, with any subcommand as in `llama serve`, its arguments and its variables."""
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
    if argv[0].startswith("-"):
        return None, argv, env
    length = 2 if argv[1:] and argv[1] in SUBCOMMANDS else 1
    return " ".join(argv[:length]) or None, argv[length:], env
