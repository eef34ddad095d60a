"""Follows pasted statements as a shell would, and collects the llama-server commands."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from draftgate.config.fields import expand_home, plain_dashes
from draftgate.config.server_command import (
    ASSIGNMENT,
    PLACING_WRAPPERS,
    WRAPPERS,
    ServerCommand,
    program_name,
    read_command,
)
from draftgate.engine import flags
from draftgate.engine.binary import SUBCOMMANDS
from draftgate.engine.llama_args import LlamaArgs, Option
from draftgate.errors import ConfigError
from draftgate.importing.docker import from_docker
from draftgate.importing.invocation import Invocation, is_relative, join_path
from draftgate.importing.scope import Scope, ShellError
from draftgate.importing.shells import Shell
from draftgate.importing.statements import Statement, read_statements

MAX_STATEMENTS = 2000
MAX_WORDS = 500  # in one command

_SERVER = re.compile(r"(.*[-_])?llama[-_]server([-_.].*)?|server")
_ENGINES = ("docker", "podman")
_JSON_FLAGS = ("--chat-template-kwargs", "--json-schema", "--webui-config")
_HOME = ("HOME", "USERPROFILE", "PWD")


def read_commands(
    text: str, name: str, environ: Mapping[str, str], cwd: Path, shell: Shell | None = None
) -> list[ServerCommand]:
    script = _Script(name, environ, cwd)
    for statement in _joined(read_statements(text, name, script.scope, shell), name):
        try:
            script.follow(statement)
        except (ConfigError, ShellError) as error:
            raise ConfigError(f"{name}:{statement.line}: {str(error).removesuffix('.')}.") from None
    if not script.commands:
        raise ConfigError(
            f"{name} holds no llama-server command. Paste one like `llama-server -m FILE`."
        )
    last = script.commands[-1]
    return [*script.commands[:-1], replace(last, notices=[*last.notices, *script.notices])]


def _joined(statements: Iterator[Statement], name: str) -> Iterator[Statement]:
    """A line that starts with a flag continues a command whose mark a web page swallowed."""
    held: Statement | None = None
    for count, statement in enumerate(statements):
        first = statement.words[0]
        if held and flags.looks_like_flag(plain_dashes(first).partition("=")[0]):
            held.words.extend(statement.words)
        else:
            yield from [held] if held else []
            held = statement
        if count > MAX_STATEMENTS or len(held.words) > MAX_WORDS:
            raise ConfigError(
                f"{name}:{statement.line}: this is over {MAX_STATEMENTS} statements, or "
                f"{MAX_WORDS} words in one. Paste the llama-server commands alone."
            )
        if _sets_variables(held.words):  # the next statement may use them, so they cannot wait
            yield held
            held = None
    yield from [held] if held else []


def _sets_variables(words: list[str]) -> bool:
    return words[0] in ("export", "unset") or all(map(ASSIGNMENT.fullmatch, words))


class _Script:
    def __init__(self, name: str, environ: Mapping[str, str], cwd: Path) -> None:
        self.scope = Scope(environ)
        self.commands: list[ServerCommand] = []
        self.notices: list[str] = []
        self._name = name
        self._inherited = {k: v for k, v in environ.items() if k.startswith("LLAMA_") and v}
        self._cwd = cwd
        self._folder = ""

    def follow(self, statement: Statement) -> None:
        words = statement.words
        if _sets_variables(words):
            self._assign(words)
        elif words[0].lower() in ("cd", "pushd", "set-location"):
            if len(words) > 1 and not self._unresolved_in(words[-1]):
                self._folder = join_path(self._folder, words[-1])
        elif found := self._invocation(words):
            if not found.args.has("--help", "--version", "--list-devices"):
                self.commands.append(self._command(found))
        elif _loads_a_model(words):
            where, program = f"{self._name}:{statement.line}", program_name(words[0])
            self.notices.append(f"{where} is skipped: {program} is not llama-server.")

    def _assign(self, words: list[str]) -> None:
        for word in words[words[0] in ("export", "unset") :]:
            name, equals, value = word.partition("=")
            if words[0] == "unset":
                self.scope.unset(name)
            elif name.isidentifier():
                self.scope.set(
                    name, expand_home(value) if equals else None, export=words[0] == "export"
                )

    def _invocation(self, words: list[str]) -> Invocation | None:
        start = next(i for i, word in enumerate(words) if not ASSIGNMENT.fullmatch(word))
        if program_name(words[start]) in (*WRAPPERS, "draftgate"):
            programs = (i for i, word in enumerate(words) if _is_program(word))
            start = next(programs, start)
        before, (binary, *tokens) = words[:start], words[start:]
        assigned = (word.split("=", 1) for word in before if ASSIGNMENT.fullmatch(word))
        env = self.scope.exported() | {name: expand_home(value) for name, value in assigned}
        program = program_name(binary)
        if program in _ENGINES:
            if "run" not in tokens[:2]:
                return None
            rest = list(map(plain_dashes, tokens[tokens.index("run") + 1 :]))
            found = from_docker(rest, self.scope, env, self._cwd)
        elif plain_dashes(binary).startswith("-") and _loads_a_model(words):
            found = Invocation(None, [binary, *tokens], self._inherited | env)
        elif program == "llama" and tokens[:1] in [[word] for word in SUBCOMMANDS]:
            is_prose = not _is_server("llama-server", tokens[1:], env)
            found = (
                None
                if is_prose
                else Invocation(f"{binary} {tokens[0]}", tokens[1:], self._inherited | env)
            )
        elif _is_server(binary, tokens, env):
            found = Invocation(binary, tokens, self._inherited | env)
        else:
            return None
        if found:
            found.notices += [
                f"{word} is left out. Put it before `draftgate serve`; backends inherit it."
                for word in before
                if word in PLACING_WRAPPERS
            ] + [
                f"{name} is taken from this shell's environment."
                for name, value in self._inherited.items()
                if found.env.get(name) == value and name not in env
            ]
        return found

    def _command(self, found: Invocation) -> ServerCommand:
        found.move_paths(lambda path: join_path(self._folder, path))
        if found.binary and is_relative(found.binary) and re.search(r"[/\\]", found.binary):
            found.binary = join_path(self._folder, found.binary)
        args = LlamaArgs.of(map(_with_sound_json, found.args.options))
        for option in args.only("--api-key", "--api-key-file", "--host", "--port").options:
            if self._unresolved_in(*option.values):
                raise ConfigError(
                    f"{option.flag} holds a variable or a command that has no value here. "
                    "Write the value itself, or single-quote a literal $."
                )
        command = read_command(found.binary, args.tokens, found.env)
        written = (
            found.binary or "",
            *command.args.tokens,
            *command.aliases,
            *command.env.values(),
        )
        notices = [
            f"warning: {text} has no value here and stays as written, since nothing pasted is "
            "run. Replace it in the config."
            for text in self._unresolved_in(*written)
        ] + [
            f"{name} is taken from this shell's environment."
            for name in self.scope.borrowed
            if name not in _HOME
        ]
        return replace(command, notices=[*found.notices, *notices, *command.notices])

    def _unresolved_in(self, *words: str) -> list[str]:
        text = "\0".join(words)
        return [written for written in dict.fromkeys(self.scope.unresolved) if written in text]


def _is_program(word: str) -> bool:
    name = program_name(word)
    return name in (*_ENGINES, "llama") or bool(
        _SERVER.fullmatch(name) and not ASSIGNMENT.fullmatch(word)
    )


def _loads_a_model(words: list[str]) -> bool:
    args = LlamaArgs(map(plain_dashes, words))
    return args.has("--hf-repo") or (args.value("--model") or "").lower().endswith(".gguf")


def _is_server(binary: str, tokens: list[str], env: Mapping[str, str]) -> bool:
    """A fork or a wrapper script may have any name, but not that of another llama.cpp tool."""
    starts_with_flag = bool(tokens) and plain_dashes(tokens[0]).startswith("-")
    if _SERVER.fullmatch(program_name(binary)):
        is_prose = tokens and not starts_with_flag and not _loads_a_model(tokens)
        return not is_prose and bool(tokens or any(name.startswith("LLAMA_ARG_") for name in env))
    is_another_tool = re.match(r"llama-|python|echo$|main$|kobold", program_name(binary))
    return starts_with_flag and _loads_a_model(tokens) and not is_another_tool


def _with_sound_json(option: Option) -> Option:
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
    return option
