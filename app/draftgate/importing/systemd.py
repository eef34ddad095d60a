"""Reads a systemd service, or the unit of a Podman container."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from draftgate.config.fields import expand_home
from draftgate.config.server_command import program_name
from draftgate.config.text import read_text
from draftgate.errors import ConfigError
from draftgate.importing.docker import read_docker_run
from draftgate.importing.env_file import UNREADABLE, read_for_systemd
from draftgate.importing.invocation import Invocation, is_relative, join_path
from draftgate.importing.programs import script_file
from draftgate.importing.scope import ShellError, is_for_the_server
from draftgate.importing.script import Script
from draftgate.importing.source import Source
from draftgate.importing.unit_file import Setting, read_settings, split_words

_STARTS = ("ExecStart", "Image")
_NARROWING = (
    "IPAddressDeny",
    "PrivateNetwork",
    "NetworkNamespacePath",
    "RestrictNetworkInterfaces",
)
_NOT_FOLLOWED = ("PassEnvironment", "RootDirectory", "Secret")
_PLACING = ("CPUAffinity", "AllowedCPUs", "NUMAPolicy", "Nice")
_DOCKER_OPTIONS = {
    "Volume": "-v",
    "Mount": "--mount",
    "PublishPort": "-p",
    "Network": "--network",
    "WorkingDir": "-w",
    "Entrypoint": "--entrypoint",
    "AddDevice": "--device",
}


def read_units(settings: list[Setting], source: Source) -> Iterator[Invocation]:
    units = _units(settings)
    folder = source.cwd / f"{source.name}.d"
    # Path.glob raises inside a folder that this user may not enter.
    for drop_in in sorted(folder.glob("*.conf")) if os.path.isdir(folder) else ():  # noqa: PTH112
        line = units[-1][0].line
        units[-1] += [replace(s, line=line) for s in read_settings(read_text(drop_in))[0]]
        source.notices.append(f"the drop-in {drop_in.name} is read too.")
    for own in units:
        unit = _Unit(own, source)
        try:
            yield from unit.invocations()
        except ShellError as error:
            raise ConfigError(f"{source.name}:{unit.line}: {error}.") from None


def _units(settings: list[Setting]) -> list[list[Setting]]:
    """A part that starts nothing, or that first clears the command, is a drop-in."""
    parts: list[list[Setting]] = [[]]
    for setting in settings:
        if setting.key in ("[Unit]", "[Service]") and any(s.key == "ExecStart" for s in parts[-1]):
            parts.append([])
        parts[-1].append(setting)
    units = parts[:1]
    for part in parts[1:]:
        if next((setting.value for setting in part if setting.key in _STARTS), ""):
            units.append(part)
        else:
            units[-1] += part
    return units


class _Unit:
    def __init__(self, settings: list[Setting], source: Source) -> None:
        self._source = source
        # A unit that a script writes may use the script's variables.
        self._scope = source.scope.apart({"HOME": expand_home("~")})
        for name, value in source.scope.values().items():
            self._scope.set(name, value, export=False)
        self._doubts: list[str] = []
        self._settings: dict[str, list[Setting]] = {}
        for setting in settings:
            if setting.value:
                self._settings.setdefault(setting.key, []).append(setting)
            else:  # an empty value clears the list
                self._settings.pop(setting.key, None)
        self.line = 1

    def invocations(self) -> Iterator[Invocation]:
        env = self._environment()
        script = Script(self._source, self._scope)
        for start in self._settings.get("Image") or self._settings.get("ExecStart", []):
            self.line = start.line
            if start.key == "Image":
                container = read_docker_run(self._podman(), self._scope, {}, self._source.given)
                container.env = env | container.env
                words, found = [container.image], script.contained(container, start.line)
            else:
                words = self._command(start.value, env)
                found = script.started(words, env, start.line, partial(join_path, self._folder()))
            if not found and words and script_file(words) is None:
                self._source.notices.append(
                    f"{self._source.name}:{start.line} runs {program_name(words[0])}, in which no "
                    "llama-server command shows."
                )
            for invocation in found:
                self._complete(invocation)
                yield invocation

    def _values(self, key: str) -> list[str]:
        values = (setting.value for setting in self._settings.get(key, []))
        return [self._specified(re.sub(r'^"(.*)"$', r"\1", value)) for value in values]

    def _words(self, key: str) -> Iterator[str]:
        for setting in self._settings.get(key, []):
            self.line = setting.line
            yield from map(self._specified, split_words(setting.value))

    def _specified(self, text: str) -> str:
        """With systemd's specifiers, such as %h and %i, filled in."""
        name = Path(self._source.name).name
        stem = name.rpartition(".")[0]
        prefix, _, instance = stem.partition("@")
        known = {"%": "%", "n": stem and name, "N": stem, "p": prefix, "i": instance}

        def value(match: re.Match[str]) -> str:
            if match[1] == "h":
                return expand_home("~") if match.start() else "~"
            return known.get(match[1]) or self._scope.leave(match[0])

        return re.sub(r"%([%A-Za-z])", value, text)

    def _environment(self) -> dict[str, str]:
        pairs = (word.partition("=") for word in self._words("Environment"))
        env = {}
        for name, equals, value in pairs:
            if equals and name.isidentifier():
                env[name] = value
            else:
                self._doubts.append(f"line {self.line} has a word that is not NAME=value. Quote it")
        for written in self._values("EnvironmentFile"):  # files win, wherever they are named
            name = written.removeprefix("-")
            path = self._source.cwd / self._source.folder / expand_home(name)
            if (text := self._source.given.read(path)) is not None:
                env |= read_for_systemd(path, text, self._scope)
            else:
                self._doubts.append(UNREADABLE.format(name))
        unset = set(self._words("UnsetEnvironment"))
        return {name: value for name, value in env.items() if name not in unset}

    def _command(self, line: str, env: dict[str, str]) -> list[str]:
        """`$NAME` alone is split into words, and `${NAME}` is filled in anywhere."""
        used = set()

        def value(match: re.Match[str]) -> str:
            name = match[1]
            if name is None:
                return "$"
            used.add(name)
            found = env[name] if name in env else self._scope.get(name)
            self._scope.spend(len(found or ""))
            return self._scope.leave(match[0]) if found is None else found

        prefixes = line[: len(line) - len(line.lstrip("-@:+!"))]
        words: list[str] = []
        for word in map(self._specified, split_words(line[len(prefixes) :])):
            if ":" in prefixes:
                words.append(word)
            elif whole := re.fullmatch(r"\$(\w+)", word):
                words += split_words(value(whole))
            else:
                # Only a shell fills in a `$NAME` inside a word: the one that wrote or runs this.
                word = word if " " in word else re.sub(r"(?<!\$)\$(\w+)(?=/)", r"${\1}", word)
                words.append(re.sub(r"\$\$|\$\{(\w+)\}", value, word))
        for name in used & env.keys():
            if not is_for_the_server(name):
                del env[name]
        return [words[0], *words[2:]] if "@" in prefixes and words else words

    def _folder(self) -> str:
        return (self._values("WorkingDirectory") or [""])[-1].removeprefix("-")

    def _podman(self) -> list[str]:
        """The unit as the words of a `docker run`."""
        options = [
            w for key, o in _DOCKER_OPTIONS.items() for v in self._values(key) for w in (o, v)
        ]
        image = self._values("Image")[-1]
        return [*options, *self._words("PodmanArgs"), image, *self._words("Exec")]

    def _complete(self, found: Invocation) -> None:
        has = self._settings.keys()
        found.env = {name: expand_home(value) for name, value in found.env.items()}
        found.doubts += self._doubts
        found.doubts += [f"{key}= limits who can reach it" for key in _NARROWING if key in has]
        found.doubts += [f"{key}= is not followed" for key in _NOT_FOLLOWED if key in has]
        found.notices += [
            f"{key}= is left out. Set it in draftgate's own unit; backends inherit it."
            for key in _PLACING
            if key in has
        ]
        binds = (*self._values("BindPaths"), *self._values("BindReadOnlyPaths"))
        found.doubts += ["BindPaths= moves a path"] * any(":" in bind for bind in binds)
        found.run_in(self._folder())
        found.unresolved += self._scope.unresolved

        def checked(path: str) -> str:
            if is_relative(path):
                found.notices.append(
                    f"warning: the unit has no WorkingDirectory=, so {path} started at / or at "
                    "the user's home. Write it in full."
                )
            return path

        if "Image" not in has:
            found.moves.append(checked)
