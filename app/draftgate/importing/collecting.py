"""The commands of all the texts of one import."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from draftgate.config.schema import Address
from draftgate.config.server_command import ServerCommand
from draftgate.config.text import printable
from draftgate.errors import ConfigError
from draftgate.importing.commands import commands_of
from draftgate.importing.exposure import no_more_open
from draftgate.importing.formats import read_source
from draftgate.importing.invocation import WAY_OUT, Invocation
from draftgate.importing.scope import Scope, ShellError
from draftgate.importing.shells import Shell
from draftgate.importing.source import Given, Source

MAX_COMMANDS = 256


def collect(
    given: Given, environ: Mapping[str, str], shell: Shell | None
) -> tuple[list[ServerCommand], list[str]]:
    """The commands, and the notices that belong to no one of them."""
    sources = list(_sources(given, environ, shell))
    found = [invocation for source in sources for invocation in source.invocations]
    presets = Given(given.cwd, [(s.name, text) for s in sources for text in s.presets])
    commands, faults = _commands(found, presets)
    unnamed = dict.fromkeys(name for name, _ in presets.texts if name not in presets.taken)
    commands += _commands(list(map(_router_for, unnamed)), presets)[0]
    if not commands:
        raise ConfigError("\n".join(faults))
    notices = [notice for source in sources for notice in source.notices]
    notices += [f"warning: {fault}" for fault in faults]
    is_certain = not any(invocation.doubts for invocation in found)
    notices += [] if is_certain else [WAY_OUT]
    has_key = any(command.keys or command.key_files for command in commands)
    if not has_key and any(source.mentions_a_key for source in sources):
        is_certain = False
        notices.append("warning: the text mentions a key, but none was found for a command.")
    commands, closing = no_more_open(commands, is_certain=is_certain)
    return commands, notices + closing


def _sources(given: Given, environ: Mapping[str, str], shell: Shell | None) -> Iterator[Source]:
    def is_named(name: str) -> bool:
        others = (text for other, text in given.texts if other != name)
        return Path(name).name == ".env" or any(Path(name).name in text for text in others)

    # A script or a file of variables that a service names is read there, and only there.
    for name, text in sorted(given.texts, key=lambda pair: is_named(pair[0])):
        if name in given.taken:
            continue
        source = Source(name, Scope(environ), given, shell)
        try:
            read_source(text, source)
        except ShellError as error:
            raise ConfigError(f"{name}: {error}.") from None
        if not source.invocations and not source.presets:
            absence = f"{name} holds no llama-server command."
            hints = source.notices or ["Paste one like `llama-server -m FILE`."]
            if WAY_OUT not in hints[-1]:
                hints.append(WAY_OUT)
            raise ConfigError("\n".join([absence, *map(printable, hints)]))
        yield source


def _router_for(preset: str) -> Invocation:
    """The plainest router that could serve a preset that came without its command."""
    notice = (
        f"a preset does not hold the router's address, so this listens on {Address()}. "
        "Import the router's command too, to keep its address, keys and flags."
    )
    tokens = ["--models-preset", preset, "--port", str(Address().port)]
    return Invocation(None, tokens, {}, where=preset, notices=[notice])


def _commands(found: list[Invocation], presets: Given) -> tuple[list[ServerCommand], list[str]]:
    """The commands, and the fault of each entry that is left out. Any other fault is raised."""
    commands: list[ServerCommand] = []
    faults = []
    for invocation in found:
        try:
            commands += commands_of(invocation, presets)
        except ConfigError as error:
            doubts = "; ".join(dict.fromkeys(invocation.doubts))
            cause = f"{error} Also, {doubts}. {WAY_OUT}" if doubts else str(error)
            if invocation.entry is None:
                raise ConfigError(printable(f"{invocation.where}: {cause}")) from None
            faults.append(printable(f"{invocation.where}: {invocation.entry} is left out: {cause}"))
        if len(commands) > MAX_COMMANDS:
            raise ConfigError(f"there are over {MAX_COMMANDS} commands. Import fewer at a time.")
    return commands, faults
