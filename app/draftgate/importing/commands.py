"""What a reader found, as commands that can be served, with all that is uncertain named."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from draftgate.config.fields import expand_home, plain_args
from draftgate.config.router_command import read_router
from draftgate.config.server_command import ServerCommand, read_command
from draftgate.engine.args import flags, switches
from draftgate.engine.args.llama_args import LlamaArgs, Option
from draftgate.engine.args.variables import flag_for, lift_variables
from draftgate.errors import ConfigError
from draftgate.importing.invocation import Invocation
from draftgate.importing.scope import why_unread
from draftgate.importing.source import Given

_JSON_FLAGS = ("--chat-template-kwargs", "--json-schema", "--webui-config")
# Without these the server only does less, so they need not cost the user the whole import.
_BUILT_IN_ROUTES = ("--tools", "--webui-mcp-proxy")
_ACCESS = ("--api-key", "--api-key-file", "--host", "--port")


def commands_of(found: Invocation, presets: Given) -> list[ServerCommand]:
    """One command, or one for each model of a router. Adds to the doubts of `found`."""

    def locate(path: str) -> Path:
        return presets.cwd / expand_home(found.moved(path))

    def read(path: Path) -> str:
        if (text := presets.read(path, or_only=True)) is None:
            raise ConfigError(f"the preset {path} is not here. Name it as a second file to import.")
        return text

    if why := why_unread([found.binary or "", *found.tokens, *found.env.values()]):
        raise ConfigError(why)
    written = _without_strays(found, plain_args(found.tokens))
    # What could not be read may name a model, and then the command is no router.
    sees_cache = found.sees_cache and not (found.doubts or found.names)
    router = read_router(written.tokens, found.env, locate, read, sees_cache=sees_cache)
    if router:
        found.notices += router.notices
        commands = router.commands(partial(_command, found))
    else:
        one = _command(found, written, found.env)
        commands = [replace(one, aliases=found.names, is_entry=True) if found.names else one]
    for doubt in found.doubts:
        found.warn(f"{doubt}.")
    notices = dict.fromkeys(found.notices)
    return [
        replace(
            command,
            model_keys={**command.model_keys, **found.model_keys},
            top_keys=found.top_keys or command.top_keys,
            notices=[*notices, *command.notices],
        )
        for command in commands
    ]


def _without_strays(found: Invocation, args: LlamaArgs) -> LlamaArgs:
    """A variable that is no flag's value may stand for any flags, a key among them."""
    options = []
    for option in args.options:
        room = switches.most_values(option.flag) if option.flag else 0
        spare = option.values[room:]
        strays = [word for word in spare if found.unresolved_in(word)]
        unset = found.unresolved_in(*strays)
        for text in unset:
            # An unset variable is empty in a shell too, but a condition or a command may set flags.
            is_decided = any(d.startswith(f"{text.strip('${}')} is set by") for d in found.doubts)
            if is_decided or text.startswith(("$(", "`")):
                found.doubts.append("a config without them would not be your command")
                raise ConfigError(
                    f"only running the script tells which flags {_shown(text)} gives."
                )
        found.doubts += [f"{_shown(text)} has no value here, and is left out" for text in unset]
        if len(spare) > len(strays) and option.flag:
            found.doubts.append(f"{option.flag} is followed by more words than it takes")
        values = (*option.values[:room], *(word for word in spare if word not in strays))
        options += [Option(option.flag, values)] if option.flag or values else []
    return LlamaArgs.of(options)


def _command(found: Invocation, written: LlamaArgs, variables: dict[str, str]) -> ServerCommand:
    args, env = lift_variables(written, _without_unset(found, variables))
    for option in args.only(*_ACCESS).options:
        if texts := found.unresolved_in(*option.values):
            # What looks like a variable may be part of the key, so it is not shown.
            is_safe = option.name != "--api-key" or texts[0] in option.values
            which = f" ({_shown(texts[0])})" if is_safe else ""
            raise ConfigError(
                f"{option.flag} holds a variable or a command that has no value here{which}. "
                "Set it, write the value itself, or single-quote a literal $."
            )
    found.notices += [
        f"warning: {option.flag} is left out: it opens routes that draftgate keeps closed."
        for option in args.only(*_BUILT_IN_ROUTES).options
    ]
    for _, path in args.inputs(*flags.WEIGHTS, *flags.ADAPTERS, *flags.OTHER_INPUTS):
        if "*" in path and not found.unresolved_in(path):
            found.warn(f"the * in {path} is not filled in. Write the file's name.")
    options = args.without(*_BUILT_IN_ROUTES).options
    args = LlamaArgs.of(_with_sound_json(found, _moved(found, option)) for option in options)
    if why := why_unread(args.tokens):  # its paths now start at a folder that was not understood
        raise ConfigError(why)
    command = read_command(found.binary, args.tokens, env)
    if not command.keys and not command.key_files:
        found.doubts += ["--api-key is empty"] * args.has("--api-key")
        found.doubts += [
            f"{name} looks like a key, but gives llama-server none"
            for name in variables
            if re.search("API_?KEY", name, re.IGNORECASE)
        ]
    kept = (found.binary or "", *command.args.tokens, *command.aliases, *command.env.values())
    for text in found.unresolved_in(*kept):
        found.warn(
            f"{_shown(text)} has no value here and stays as written, since nothing pasted is run. "
            "Replace it in the config."
        )
    return command


def _without_unset(found: Invocation, variables: dict[str, str]) -> dict[str, str]:
    """Drop `NAME=$NAME` where it has no value. In the config it would hide the real variable."""
    kept = {}
    for name, value in variables.items():
        is_unset = value in (f"${name}", f"${{{name}}}") and found.unresolved_in(value)
        if is_unset and flag_for(name) not in _ACCESS:
            found.warn(f"{name} has no value here, and is left out.")
        else:
            kept[name] = value
    return kept


def _shown(unresolved: str) -> str:
    """Only the start of a command or a default, since the rest may hold a key."""
    start = re.match(r"\$\(\S+ |`\S+ |\$\{\w+[^\w}\[]", unresolved)
    return f"{start[0]}…" if start else unresolved[:80]


def _moved(found: Invocation, option: Option) -> Option:
    if option.name not in flags.PATHS or not option.values:
        return option
    first, *rest = option.values
    paths = first.split(",") if option.name in flags.ADAPTERS else [first]
    return Option(option.flag, (",".join(map(found.moved, paths)), *rest))


def _with_sound_json(found: Invocation, option: Option) -> Option:
    """Undo a web page's curly quotes, and the backslashes that Windows PowerShell needs."""
    if option.name not in _JSON_FLAGS or len(option.values) != 1:
        return option
    value = option.values[0]
    for candidate in (value, re.sub('[“”]|\\\\"', '"', value)):
        try:
            json.loads(candidate)
        except (ValueError, RecursionError):
            continue
        return Option(option.flag, (candidate,))
    if not found.unresolved_in(value):
        found.warn(f"{option.flag} is not JSON. Check its quotes.")
    return option
