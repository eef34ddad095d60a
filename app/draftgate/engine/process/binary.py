"""What a llama-server binary accepts, from its own --help. Version strings cannot be trusted."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from draftgate.engine.args import flags
from draftgate.engine.process.child_log import CUDA_FAILED
from draftgate.errors import DraftgateError

HELP_TIMEOUT = 60  # a CUDA build sets up its devices first

_FLAG = flags.FLAG.pattern
# ik_llama.cpp indents a lone long flag by nine, and may put a value between two spellings.
_ENTRY = re.compile(
    rf"^ {{0,9}}(?P<spellings>{_FLAG}(?:(?: [A-Z]+)?, +{_FLAG})*)"
    r"(?P<placeholder>(?: \S+)*)(?P<text>.*(?:\n {10}.*)*)",
    re.MULTILINE,
)
_DEFAULT = re.compile(r"\(default: ([\w,.-]+)")
_VARIABLE = re.compile(r"\(env: (\w+)\)")
_CONFIG_FILE = re.compile(r"using config file: (.+)")
SUBCOMMANDS = ("serve", "server")  # of the program `llama`


@dataclass(frozen=True)
class Program:
    """A binary, with the words that make it the server, as in `llama serve`."""

    path: Path
    words: tuple[str, ...] = ()

    @property
    def argv(self) -> list[str]:
        return [str(self.path), *self.words]

    def __str__(self) -> str:
        return " ".join(self.argv)

    def quoted(self) -> str:
        return shlex.join(self.argv)


@dataclass(frozen=True)
class BinaryInfo:
    # Each spelling that the binary accepts -> what stands for its value, or "" for a switch.
    placeholders: Mapping[str, str] = field(default_factory=dict, repr=False)
    spec_types: tuple[str, ...] = ()
    trace_level: bool = False  # the memory lines are logged only with `-lv 4`
    defaults: Mapping[str, str] = field(default_factory=dict, repr=False)  # by spelling
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # -> its flag
    config_files: tuple[Path, ...] = ()  # that it read before its arguments

    def default_number(self, flag: str) -> int | None:
        stated = self.defaults.get(flag, "")
        return int(stated) if stated.isascii() and stated.isdecimal() else None

    @property
    def default_spec_types(self) -> list[str]:
        """What drafts although no flag asks for it."""
        stated = self.defaults.get("--spec-type", "").split(",")
        return [kind for kind in stated if kind in self.spec_types and kind != "none"]

    def placeholder(self, spelling: str) -> str | None:
        """None where the binary would refuse it. In a long flag, it reads `_` as `-`."""
        written = spelling.replace("_", "-") if spelling.startswith("--") else spelling
        return self.placeholders.get(written)

    def accepts(self, spelling: str) -> bool:
        return self.placeholder(spelling) is not None

    def spelling_of(self, flag: str) -> str | None:
        """The way to write this flag for this binary, as near as can be to how it was written."""
        slip_mended = (f"-{flag.lstrip('-')}", f"--{flag.lstrip('-')}")
        candidates = (flag, *slip_mended, *flags.spellings(flag))
        return next(filter(self.accepts, candidates), None)

    def knows(self, flag: str) -> bool:
        """False too for a flag that --help lists only to say that it was removed."""
        return any(map(self.accepts, (flag, *flags.spellings(flag))))


def parse_help(text: str) -> BinaryInfo:
    text = text.replace("\r", "")
    placeholders: dict[str, str] = {}
    texts: dict[str, str] = {}
    variables: dict[str, str] = {}
    for entry in _ENTRY.finditer(text):
        said, spellings = " ".join(entry["text"].split()), re.findall(_FLAG, entry["spellings"])
        if "has been removed" not in said:
            placeholders |= dict.fromkeys(spellings, entry["placeholder"].strip())
            texts |= dict.fromkeys(spellings, said)
            variables |= dict.fromkeys(_VARIABLE.findall(said), spellings[0])
    listed = re.search(r"\btypes: ([\w-]+(?:, [\w-]+)*)", texts.get("--spec-type", ""))
    spec_types = re.findall(
        r"[a-z][\w-]*", listed[1] if listed else placeholders.get("--spec-type", "")
    )
    # b9222 already logs at trace level, but its help still calls level 4 debug.
    trace_level = "4: trace" in texts.get("-lv", "") or "--no-log-prefix" in placeholders
    defaults = {flag: found[1] for flag, said in texts.items() if (found := _DEFAULT.search(said))}
    config_files = tuple(Path(name.strip()) for name in _CONFIG_FILE.findall(text))
    return BinaryInfo(
        placeholders, tuple(spec_types), trace_level, defaults, variables, config_files
    )


def inspect_binary(program: Program, env: Mapping[str, str] | None = None) -> BinaryInfo:
    """Blocks on first use. `env` is the profile's, which may say where libraries are."""
    try:
        stat = program.path.stat()
    except OSError as error:
        raise DraftgateError(f"{program} cannot be run: {error.strerror}.") from None
    return _inspect(program, (stat.st_size, stat.st_mtime_ns), tuple((env or {}).items()))


@lru_cache(maxsize=32)
def _inspect(program: Program, _stamp: object, env: tuple[tuple[str, str], ...]) -> BinaryInfo:
    text = ask_binary(program, "--help", dict(env))
    if not _ENTRY.search(text) and re.search(rf"^ +{SUBCOMMANDS[0]} ", text, re.MULTILINE):
        raise DraftgateError(f"{program} is not a server by itself. Write `{program} serve`.")
    return parse_help(text)


def ask_binary(program: Program, flag: str, env: Mapping[str, str]) -> str:
    """The output of a flag that prints and exits."""
    status, output = run_binary(program, [flag], env)
    if status != 0 and not _ENTRY.search(output):
        said = output.strip().rpartition("\n")[2][:300] or f"exit status {status}"
        raise DraftgateError(f"{program} {flag} fails: {said}. Repair or reinstall that build.")
    return output


def list_gpus(program: Program, env: Mapping[str, str]) -> tuple[bool, str | None]:
    """Whether it sees a GPU, and the line that says why CUDA failed, if it did."""
    try:
        listing = ask_binary(program, "--list-devices", env)
    except DraftgateError as fault:
        listing = str(fault)
    failure = re.search(f"{CUDA_FAILED}.*", listing)
    listed = re.search(r"^\s+(?!BLAS|CPU)\w+: .*MiB", listing, re.MULTILINE)
    return listed is not None, failure[0].strip() if failure else None


def refusal(
    program: Program, tokens: Sequence[str], env: Mapping[str, str], cwd: Path
) -> str | None:
    """Why the binary refuses these arguments, if it does. A last --version prevents a load."""
    status, output = run_binary(program, [*tokens, "--version"], env, cwd)
    if status == 0:
        return None
    if said := re.search(r"error(: (invalid|unknown) argument| while handling argument).*", output):
        return said[0].strip()[:300]
    complaint, usage, _ = output.partition("\nusage: ")
    return complaint.strip().rpartition("\n")[2][:300] if usage else None


def run_binary(
    program: Program,
    tokens: Sequence[str],
    env: Mapping[str, str],
    cwd: Path | None = None,
    timeout: float | None = None,
) -> tuple[int, str]:
    timeout = timeout or HELP_TIMEOUT
    # A stale variable is fatal even to --help.
    clean = {k: v for k, v in {**os.environ, **env}.items() if not k.startswith("LLAMA_")}
    try:
        done = subprocess.run(
            [*program.argv, *tokens],
            cwd=cwd,
            env=clean,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise DraftgateError(
            f"{program} {tokens[-1]} gave no answer in {timeout} s. Is it llama-server?"
        ) from None
    except OSError as error:
        raise DraftgateError(
            f"{program} cannot be run: {error.strerror}. Use a build made for this machine."
        ) from None
    return done.returncode, done.stdout.decode(errors="replace")
