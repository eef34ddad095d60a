"""llama-server commands as a config's settings: those that answer alike become profiles."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from draftgate.config.fields import read_origin
from draftgate.config.schema import OFF, Address, name_for
from draftgate.config.server_command import ServerCommand
from draftgate.engine.args import answers, flags, variables
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.speculation import NGRAM
from draftgate.notices import WARNING

Settings = dict[str, Any]

NGRAM_TO_TRY = LlamaArgs(["--spec-type", NGRAM])


def settings_for(
    commands: Sequence[ServerCommand], cwd: Path, *, guarded: bool = False, placed: bool = False
) -> tuple[Settings, list[str]]:
    """Settings as a config file would hold them, with `args` as LlamaArgs, and the notices.

    With `guarded`, the caller settles who may use the gateway, so `allow_anonymous` is not set.
    With `placed`, the caller has an address, so `listen` is set only where a command names one.
    """
    notices = [notice for command in commands for notice in command.notices]
    settings = _access(commands, cwd, guarded, placed, notices)
    settings |= _top_keys(commands, notices)
    binary = commands[0].binary
    if binary is not None:
        settings["llama_server"] = binary
    models: Settings = {}
    taken: set[str] = set()
    firsts: dict[object, tuple[str, ServerCommand]] = {}  # by weights
    for group in _answering_alike(commands):
        names = list(dict.fromkeys(alias for command in group for alias in command.aliases))
        name = _unused(names[0] if names else group[0].default_name, taken)
        aliases = [alias for alias in names[1:] if alias not in taken]
        if names and [name, *aliases] != names:
            notices.append(f"two models share an alias, so the later one is called {name}.")
        taken |= {name, *aliases}
        first_name, first = firsts.setdefault(group[0].weights, (name, group[0]))
        differing = answers.differing([first.answers, group[0].answers])
        if differing and not group[0].is_entry:
            notices.append(
                f"{first_name} and {name} share weights, but differ in {', '.join(differing)}, "
                "which changes answers. So they are two models, not profiles of one."
            )
        own = _filled(aliases=aliases) | dict(group[0].model_keys)
        models[name] = own | _model(name, group, binary, notices)
    return settings | {"models": models}, list(dict.fromkeys(notices))


def _top_keys(commands: Sequence[ServerCommand], notices: list[str]) -> Settings:
    """Those that every command has. One source's limit must not unload another's models."""
    stated = dict.fromkeys(pair for command in commands for pair in command.top_keys.items())
    shared = {k: v for k, v in stated if all(c.top_keys.get(k) == v for c in commands)}
    if others := [f"`{k}: {str(v).lower()}`" for k, v in stated if k not in shared]:
        notices.append(f"{', '.join(others)}: left out, as it holds for only some of the models.")
    return shared


def _answering_alike(commands: Sequence[ServerCommand]) -> Iterable[list[ServerCommand]]:
    groups: dict[object, list[ServerCommand]] = {}
    for number, command in enumerate(commands):
        key = number if command.is_entry else frozenset(command.answers.items())
        groups.setdefault(key, []).append(command)
    return groups.values()


def _filled(**settings: Any) -> Settings:
    return {key: value for key, value in settings.items() if value}


def _unused(name: str, taken: Iterable[str]) -> str:
    candidates = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def _addresses(
    commands: Sequence[ServerCommand], placed: bool, notices: list[str]
) -> list[Address]:
    stated = [command for command in commands if command.host or command.port is not None]
    addresses = []
    for command in stated or commands[: 0 if placed else 1]:
        port = command.port
        if port is None and command.usual_port:
            port, source = command.usual_port
            notices.append(f"there is no --port, so the port is {port}, the default of {source}.")
        elif port is None:
            port = Address().port
            notices.append(
                f"there is no --port and the binary cannot be asked, so the port is {port}. "
                "Builds from October 2026 on use 9931."
            )
        addresses.append(Address(command.host or Address().host, port))
    return list(dict.fromkeys(addresses))


def _access(
    commands: Sequence[ServerCommand], cwd: Path, guarded: bool, placed: bool, notices: list[str]
) -> Settings:
    """Where the gateway listens, and who may use it."""
    addresses = _addresses(commands, placed, notices)
    keys = list(dict.fromkeys(key for command in commands for key in command.read_keys(cwd)))
    is_open = bool(addresses and not addresses[0].is_loopback and not keys and not guarded)
    if len(addresses) > 1:
        notices.append(f"the commands listen on different addresses. {addresses[0]} serves all.")
    if is_open:
        notices.append(
            f"{WARNING}{addresses[0]} has no key, so anyone on the network can use it, as they "
            "could before (allow_anonymous). To add a key, pass --api-key KEY or set "
            "DRAFTGATE_API_KEYS."
        )
    listen = str(addresses[0]) if addresses else None
    origins = _origins(commands, notices)
    return _filled(listen=listen, api_keys=keys, allow_anonymous=is_open, cors_origins=origins)


def _origins(commands: Sequence[ServerCommand], notices: list[str]) -> list[str]:
    """Those that every command names, since one gateway serves them all.

    llama-server's own default, which allows every origin, is never taken over.
    """
    first, *others = (_origins_of(command, notices) for command in commands)
    origins = [origin for origin in first if all(origin in each for each in others)]
    if any(set(each) != set(origins) for each in (first, *others)):
        notices.append("the commands differ in --cors-origins, so only those of all are allowed.")
    if "*" in origins:
        notices.append(
            f"{WARNING}--cors-origins * lets every web site that you visit call the gateway. "
            "Name your own origins instead."
        )
    return origins


def _origins_of(command: ServerCommand, notices: list[str]) -> list[str]:
    listed = command.args.value("--cors-origins") or command.env.get("LLAMA_ARG_CORS_ORIGINS", "")
    origins = []
    for text in filter(str.strip, listed.split(",")):
        try:
            origins.append(read_origin(text.strip()))
        except ValueError as error:
            notices.append(f"--cors-origins {text.strip()} is left out: {error}.")
    return origins


def _model(
    name: str, group: Sequence[ServerCommand], default_binary: str | None, notices: list[str]
) -> Settings:
    # `off` is the model's arguments alone, so they are what every command has in common.
    plain = [command.args.non_speculative().as_dict() for command in group]
    shared = [
        flag for flag, values in plain[0].items() if all(p.get(flag) == values for p in plain)
    ]
    env = {
        key: value
        for key, value in group[0].env.items()
        if not variables.is_speculative(key) and all(c.env.get(key) == value for c in group)
    }
    binaries = [command.binary or "llama-server" for command in group]
    profiles: Settings = {}
    for command, binary in zip(group, binaries, strict=True):
        own = command.args.without(*shared, *map(flags.negation, shared))
        own_env = {key: value for key, value in command.env.items() if key not in env}
        if not own.drafts():
            if unused := own.speculative():
                notices.append(f"{unused} is left out: the command has no drafter.")
            own = own.non_speculative()
            own_env = {k: v for k, v in own_env.items() if not variables.is_speculative(k)}
        profile = _filled(args=own, env=own_env, llama_server=binary != binaries[0] and binary)
        if profile not in profiles.values():
            profiles[_unused(name_for(own) if own.drafts() else OFF, profiles)] = profile
    notices += _differences(name, profiles)
    args = group[0].args.only(*shared, *map(flags.negation, shared))
    generates = not args.has("--embeddings", "--reranking")
    if generates and not any(command.args.drafts() for command in group):
        off = profiles[OFF]
        profiles["ngram"] = off | {"args": off.get("args", LlamaArgs()) + NGRAM_TO_TRY}
        notices.append(f"{name} has no speculation, so it gets a profile to try: {NGRAM_TO_TRY}.")
    # Where all set a flag but differ, as with -ngl, its default suits `off` less than any of them.
    disputed = [flag for flag in plain[0] if flag not in shared and all(flag in p for p in plain)]
    # The slots divide the context, so `off` cannot take the one without the other.
    disputed += ["--parallel", "--kv-unified"] if answers.CONTEXT in disputed else []
    profiles.setdefault(OFF, _filled(args=group[0].args.only(*disputed).without(*shared)))
    own_binary = binaries[0] != (default_binary or "llama-server") and binaries[0]
    return _filled(llama_server=own_binary, args=args, env=env, search=generates, profiles=profiles)


def _differences(model: str, profiles: Mapping[str, Settings]) -> list[str]:
    extras = []
    for name, profile in profiles.items():
        args: LlamaArgs = profile.get("args", LlamaArgs()).non_speculative()
        own = [str(args)] * bool(args) + ["its own binary"] * ("llama_server" in profile)
        own += [key for key in profile.get("env", ()) if not variables.is_speculative(key)]
        if own:
            extras.append(f"{name} has {', '.join(own)}")
    if not extras:
        return []
    return [
        f"the profiles of {model} differ in more than speculation: {'; '.join(extras)}. "
        "That may explain a difference in speed, and may prevent hand-off."
    ]
