"""Reads a `docker run` line."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from draftgate.config.fields import expand_home
from draftgate.errors import ConfigError
from draftgate.importing.container import Container
from draftgate.importing.scope import Scope
from draftgate.importing.source import Given

_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|init|privileged|detach|interactive|tty|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy)"
)
_LONG = {
    "-v": "--volume",
    "-e": "--env",
    "-p": "--publish",
    "-w": "--workdir",
    "--net": "--network",
}
_HERE = re.compile(r"^(\$\(pwd\)|`pwd`|\$\{?PWD\}?|%cd%)", re.IGNORECASE)

Options = dict[str, list[str]]


def read_docker_run(
    words: list[str], scope: Scope, env: dict[str, str], given: Given, folder: str = ""
) -> Container:
    """`words` follow a `docker run` that is typed in `folder`."""
    options, image, command = _split(words, scope)
    container = Container(
        image,
        entrypoint=[word for word in options["--entrypoint"][-1:] if word],
        command=command,
        published=options["--publish"],
        on_host_network="host" in options["--network"],
        workdir=next(reversed(options["--workdir"]), None),
        doubts=["an option of the container has no value here"] * bool(options["unresolved"]),
    )
    for volume in options["--volume"]:
        container.mount(_HERE.sub(".", volume))
    for mount in options["--mount"]:
        keys = dict(part.partition("=")[::2] for part in mount.split(","))
        target = keys.get("target") or keys.get("dst") or keys.get("destination")
        container.mount(f"{_HERE.sub('.', keys.get('source') or keys.get('src', ''))}:{target}")
    for gpus in options["--gpus"] + options["--device"]:
        if chosen := re.search(r"(?:device|nvidia\.com/gpu)=([\w,-]+)", gpus):
            container.gpus = ",".join(filter(None, [container.gpus, chosen[1]]))
    entries = []
    for name in options["--env-file"]:
        lines = _lines(given, given.cwd / expand_home(folder) / expand_home(name))
        if lines is None:
            container.doubts.append(f"the variables in {name} cannot be read here")
        entries += lines or []
    for entry in entries + options["--env"]:
        name, equals, value = entry.partition("=")
        container.env[name] = (
            value if equals else env.get(name) or scope.get(name) or scope.leave(f"${name}")
        )
    return container


def _split(words: list[str], scope: Scope) -> tuple[Options, str, list[str]]:
    options: Options = defaultdict(list)
    rest = iter(words)
    for word in rest:
        if word in scope.unresolved and "IMAGE" not in word.upper():
            options["unresolved"].append(word)
            continue
        if not word.startswith("-"):
            return options, word, list(rest)
        name, equals, value = word.partition("=")
        if _SWITCH.fullmatch(name):
            continue
        if attached := re.fullmatch(r"-[dit]*([a-z])=?(.*)", word):  # -p8080:8080, -dp 8080:8080
            name, value, equals = f"-{attached[1]}", attached[2], attached[2]
        options[_LONG.get(name, name)].append(value if equals else next(rest, ""))
    return options, "", []


def _lines(given: Given, path: Path) -> list[str] | None:
    """docker takes each line as it is, quotes included. None for a file that cannot be read."""
    with suppress(ConfigError):
        if (text := given.read(path)) is not None:
            return [line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]
    return None
