"""Follows a script's statements as far as that is certain, and collects its llama-servers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from draftgate.config.fields import expand_home, plain_dashes
from draftgate.config.server_command import ASSIGNMENT, PLACING_WRAPPERS, program_name
from draftgate.engine.args import flags
from draftgate.engine.process.binary import SUBCOMMANDS
from draftgate.errors import ConfigError
from draftgate.importing import programs
from draftgate.importing.container import Container
from draftgate.importing.control import loads_variables
from draftgate.importing.docker import read_docker_run
from draftgate.importing.folder import CHANGING, Folder
from draftgate.importing.invocation import WAY_OUT, Invocation, Move
from draftgate.importing.markdown import Passage
from draftgate.importing.scope import Scope, ShellError, why_unread
from draftgate.importing.shells import BETWEEN_ITEMS, Shell
from draftgate.importing.source import Source
from draftgate.importing.statements import Statement, read_statements

MAX_STATEMENTS = 2000
MAX_WORDS = 500  # in one command
MAX_SHELLS = 4  # inside one another

_HOME = ("HOME", "USERPROFILE", "PWD")


class Script:
    """`read` takes a script. Other formats give one command to `started` or `contained`."""

    def __init__(self, source: Source, scope: Scope, depth: int = 0) -> None:
        self._source = source
        self._scope = scope
        self._depth = depth
        self._folder = Folder(scope)
        self._doubts: list[str] = []  # of every command from here on
        self._count = 0

    def read(self, passage: Passage, shell: Shell | None) -> Iterator[Invocation]:
        name = self._source.name
        loading = loads_variables(passage.text, passage.line)
        for statement in self._joined(read_statements(passage, name, self._scope, shell)):
            if loading and loading[0] <= statement.line:
                (line, script), loading = loading, None
                runs = f" runs {script}, which" if script else ""
                self._doubts.append(f"line {line}{runs} may set variables that are not read here")
            try:
                yield from self._follow(statement)
            except ShellError as error:
                raise ConfigError(f"{name}:{statement.line}: {error}.") from None

    def _joined(self, statements: Iterator[Statement]) -> Iterator[Statement]:
        """A line that starts with a flag continues a command whose `\\` a web page lost."""
        held: Statement | None = None
        for statement in statements:
            self._count += 1
            if held and flags.looks_like_flag(plain_dashes(statement.words[0]).partition("=")[0]):
                held.words.extend(statement.words)
                apart = f"the flags on line {statement.line} stand apart, but are taken as its own"
                doubts = held.doubts + (apart,) * statement.follows_prose
                held = replace(held, relies_on=held.relies_on + statement.relies_on, doubts=doubts)
            else:
                yield from [held] if held else []
                held = statement
            if self._count > MAX_STATEMENTS or len(held.words) > MAX_WORDS:
                raise ConfigError(
                    f"{self._source.name}:{statement.line}: this is over {MAX_STATEMENTS} "
                    f"statements, or {MAX_WORDS} words in one. Paste the commands alone."
                )
            # The next statement may use a variable or the folder, so these cannot wait.
            if _sets_variables(held.words) or held.words[0].lower() in CHANGING:
                yield held
                held = None
        yield from [held] if held else []

    def _follow(self, statement: Statement) -> Iterator[Invocation]:
        words, line = statement.words, statement.line
        self._folder.leave_subshells(statement)
        if _sets_variables(words):
            self._assign(statement)
        elif words[0].lower() in CHANGING:
            is_unset = any(text in words[-1] for text in self._scope.unresolved)
            if statement.block or statement.relies_on or is_unset:
                self._doubts.append(f"line {line} changes to a folder that is not certain")
            else:
                self._folder.change(statement)
        else:
            found = self.launched(words, self._scope.exported(), line)
            # What was not understood may be the program's name, or an option of its container.
            if (why := why_unread(words)) and not found and programs.may_be_a_server(words):
                raise ShellError(why.removesuffix("."))
            for invocation in found:
                invocation.doubts += [*self._doubts, *_doubts_of(statement)]
                invocation.run_in(self._folder.path)
                yield invocation
            if not found and words[0].lower() not in programs.MENTIONING:
                self._name_skipped(words, f"{self._source.name}:{line}")

    def _name_skipped(self, words: list[str], where: str) -> None:
        # Its first word alone, since a quoted command may hold a key.
        program = program_name(words[programs.start_of_program(words)].partition(" -")[0])
        if programs.hands_on_a_server(words):
            self._source.notices.append(
                f"warning: {where} is skipped: what {program} starts is not followed. {WAY_OUT}"
            )
        elif program == "llama-swap":
            self._source.notices.append(f"{where} starts llama-swap. Import its config too.")
        elif programs.loads_a_gguf(words):
            self._source.notices.append(f"{where} is skipped: {program} is not llama-server.")

    def _assign(self, statement: Statement) -> None:
        words, scope = statement.words, self._scope
        if words[0] == "set":
            words = [f"@={BETWEEN_ITEMS.join(words[2:])}"]
        for word in words[words[0] in ("export", "unset") :]:
            name, equals, value = word.partition("=")
            if words[0] == "unset":
                scope.unset(name)
            elif name.isidentifier() or name == "@":
                scope.set(name, expand_home(value) if equals else None, export=words[0] == "export")
            if equals or words[0] == "unset":
                own = [(name, block) for block in statement.inside[-1:]]
                earlier = scope.guesses.get(name.upper(), []) if own else []
                guesses = dict.fromkeys([*earlier, *own, *statement.relies_on])
                scope.guesses[name.upper()] = list(guesses)

    def started(
        self, words: list[str], env: Mapping[str, str], line: int, move: Move = str
    ) -> list[Invocation]:
        """As `launched`, for a service. A shell script that it starts is read too."""
        at = programs.script_file(words)
        if at is None:
            return self.launched(words, env, line)
        path = self._source.cwd / expand_home(move(words[at]))
        if (text := self._source.given.read(path)) is None:
            found = self.launched(words, env, line)
            for invocation in found:
                invocation.doubts.append(f"{path.name} is not here, and may add arguments")
            if not found:
                self._source.notices.append(
                    f"{self._source.name}:{line} starts {path.name}, which is not here. If that "
                    "runs llama-server, name it as a second file to import."
                )
            return found
        scope, arguments = self._scope.child({**env, **_assigned(words[:at])}), words[at + 1 :]
        scope.spend(len(text))
        for name, value in (*enumerate(arguments, start=1), ("@", BETWEEN_ITEMS.join(arguments))):
            scope.set(str(name), value, export=False)
        inner = self._inner(scope)
        inner._source = replace(self._source, name=path.name)
        inner._doubts += [f"{path.name} shifts its arguments"] * ("shift" in text.split())
        found = list(inner.read(Passage(text), Shell.BASH))
        for invocation in found:
            invocation.notices.append(f"{words[at]} is read, as {self._source.name} starts it.")
        return found

    def launched(self, words: list[str], env: Mapping[str, str], line: int) -> list[Invocation]:
        """The servers that these words start: none or one, or any number through `sh -c`."""
        if len(words) > MAX_WORDS:
            raise ShellError(f"the command has over {MAX_WORDS} words. Shorten it")
        if not words:
            return []
        start = programs.start_of_program(words)
        before, (binary, *tokens) = words[:start], words[start:]
        env = {**env, **{name: expand_home(value) for name, value in _assigned(before).items()}}
        if program_name(binary) in programs.ENGINES:
            if "run" not in tokens[:2]:
                return []
            rest = list(map(plain_dashes, tokens[tokens.index("run") + 1 :]))
            given, folder = self._source.given, self._folder.path
            found = self.contained(read_docker_run(rest, self._scope, env, given, folder), line)
        elif (text := programs.shell_script(words[start:])) is not None:
            inner = self._inner(self._scope.child(env))
            found = list(inner.read(Passage(text, line), Shell.BASH))
        else:
            found = self._server(binary, tokens, env, line)
        wrapper = programs.unknown_wrapper(before)
        for invocation in found:
            if wrapper:
                invocation.doubts.append(f"{wrapper} is left out, with any variables that it sets")
            invocation.notices += [
                f"{word} is left out. Put it before `draftgate serve`; backends inherit it."
                for word in map(program_name, before)
                if word in PLACING_WRAPPERS
            ]
        return found

    def contained(self, container: Container, line: int) -> list[Invocation]:
        """The servers that a container starts, as they would run on the host."""
        scope = self._scope.apart({})
        scope.borrowed, scope.unresolved = self._scope.borrowed, self._scope.unresolved
        words = container.words()
        found = self._inner(scope).started(words, container.env, line, container.on_host)
        for invocation in found:
            binary = (invocation.binary or "").strip() or "llama-server"
            if not (programs.is_named_server(binary.split()[0]) or binary.endswith(SUBCOMMANDS)):
                invocation.doubts.append(f"{program_name(binary)} may add arguments of its own")
            container.bring_to_host(invocation)
        return found

    def _inner(self, scope: Scope) -> "Script":
        if self._depth == MAX_SHELLS:
            raise ShellError(f"shells are nested over {MAX_SHELLS} deep. Paste the command itself")
        return Script(self._source, scope, self._depth + 1)

    def _server(
        self, binary: str, tokens: list[str], env: Mapping[str, str], line: int
    ) -> list[Invocation]:
        if plain_dashes(binary).startswith("-") and programs.loads_a_gguf([binary, *tokens]):
            found = Invocation(None, [binary, *tokens], {})
        elif program_name(binary) == "llama" and tokens and tokens[0] in SUBCOMMANDS:
            if not programs.is_server("llama-server", tokens[1:], env):
                return []
            found = Invocation(f"{binary} {tokens[0]}", tokens[1:], {})
        elif programs.is_server(binary, tokens, env):
            found = Invocation(binary, tokens, {})
        else:
            return []
        if found.args.has("--help", "--version", "--list-devices"):
            return []
        inherited = {k: v for k, v in self._scope.inherited().items() if k not in env}
        found.env, found.where = inherited | dict(env), f"{self._source.name}:{line}"
        found.unresolved = list(self._scope.unresolved)
        found.notices += [
            f"{name} is taken from this shell's environment."
            for name in (*inherited, *self._scope.borrowed)
            if name not in _HOME
        ]
        if self._scope.takes_arguments:
            found.notices.append(f"{self._source.name} is read as if it were given no arguments.")
        return [found]


def _doubts_of(statement: Statement) -> Iterator[str]:
    if statement.block:
        yield f"the command is inside {statement.block}"
    for name, block in statement.relies_on + statement.inherits:
        if block not in statement.inside:
            yield f"{name} is set by {block}"
    yield from statement.doubts
    if statement.words[-1].count("(") > statement.words[-1].count(")"):
        yield "the command ends inside a bracket, as at a | that needs quotes"


def _assigned(words: list[str]) -> dict[str, str]:
    return dict(word.split("=", 1) for word in words if ASSIGNMENT.fullmatch(word))


def _sets_variables(words: list[str]) -> bool:
    is_command = words[0] in ("export", "unset") or words[:2] == ["set", "--"]
    return is_command or all(map(ASSIGNMENT.fullmatch, words))
