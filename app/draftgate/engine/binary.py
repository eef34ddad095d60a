"""What a llama-server binary accepts, from its own --help. Version strings cannot be trusted."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from draftgate.engine import flags
from draftgate.errors import DraftgateError

HELP_TIMEOUT = 60  # a CUDA build sets up its devices first

_ENTRY = re.compile(
    r"^ {0,4}(?P<spellings>--?[A-Za-z][\w.-]*(?:, +--?[A-Za-z][\w.-]*)*)"
    r"(?P<placeholder>(?: \S+)*)(?P<text>.*(?:\n {5}.*)*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class BinaryInfo:
    # Each spelling that the binary accepts -> what stands for its value, or "" for a switch.
    placeholders: Mapping[str, str] = field(default_factory=dict, repr=False)
    spec_types: tuple[str, ...] = ()
    trace_level: bool = False  # the memory lines are logged only with `-lv 4`

    def accepts(self, spelling: str) -> bool:
        written = spelling.replace("_", "-") if spelling.startswith("--") else spelling
        return written in self.placeholders

    def spelling_of(self, flag: str) -> str | None:
        """The way to write this flag for this binary, as near as can be to how it was written."""
        slip_mended = (f"-{flag.lstrip('-')}", f"--{flag.lstrip('-')}")
        candidates = (flag, *slip_mended, *flags.spellings(flag))
        return next(filter(self.accepts, candidates), None)

    def knows(self, flag: str) -> bool:
        """False too for a flag that --help lists only to say that it was removed."""
        return any(map(self.accepts, (flag, *flags.spellings(flag))))


def parse_help(text: str) -> BinaryInfo:
    placeholders: dict[str, str] = {}
    texts: dict[str, str] = {}
    for entry in _ENTRY.finditer(text.replace("\r", "")):
        if "has been removed" not in " ".join(entry["text"].split()):
            for spelling in re.split(", +", entry["spellings"]):
                placeholders[spelling] = entry["placeholder"].strip()
                texts[spelling] = entry["text"]
    spec_types = re.findall(r"[a-z][\w-]*", placeholders.get("--spec-type", ""))
    # b9222 already logs at trace level, but its help still calls level 4 debug.
    trace_level = "4: trace" in texts.get("-lv", "") or "--no-log-prefix" in placeholders
    return BinaryInfo(placeholders, tuple(spec_types), trace_level)


def inspect_binary(path: Path, env: Mapping[str, str] | None = None) -> BinaryInfo:
    """Blocks on first use. `env` is the profile's, which may say where libraries are."""
    try:
        stat = path.stat()
    except OSError as error:
        raise DraftgateError(f"{path} cannot be run: {error.strerror}.") from None
    return _inspect(path, (stat.st_size, stat.st_mtime_ns), tuple((env or {}).items()))


@lru_cache(maxsize=32)
def _inspect(path: Path, _stamp: tuple[int, int], env: tuple[tuple[str, str], ...]) -> BinaryInfo:
    return parse_help(ask_binary(path, "--help", dict(env)))


def ask_binary(path: Path, flag: str, env: Mapping[str, str]) -> str:
    """The output of a flag that prints and exits."""
    status, output = _run(path, [flag], env)
    if status != 0 and not _ENTRY.search(output):
        said = output.strip().rpartition("\n")[2][:300] or f"exit status {status}"
        raise DraftgateError(f"{path} {flag} fails: {said}. Repair or reinstall that build.")
    return output


def refusal(path: Path, tokens: Sequence[str], env: Mapping[str, str], cwd: Path) -> str | None:
    """What the binary has against these arguments. It checks them all before it acts on --help."""
    status, output = _run(path, [*tokens, "--help"], env, cwd)
    said = re.search(r"error(: invalid argument| while handling argument).*", output)
    return said[0].strip()[:300] if said and status != 0 else None


def _run(
    path: Path, tokens: Sequence[str], env: Mapping[str, str], cwd: Path | None = None
) -> tuple[int, str]:
    # A stale variable is fatal even to --help.
    clean = {k: v for k, v in {**os.environ, **env}.items() if not k.startswith("LLAMA_")}
    try:
        done = subprocess.run(
            [path, *tokens],
            cwd=cwd,
            env=clean,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=HELP_TIMEOUT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise DraftgateError(
            f"{path} {tokens[-1]} gave no answer in {HELP_TIMEOUT} s. Is it llama-server?"
        ) from None
    except OSError as error:
        raise DraftgateError(
            f"{path} cannot be run: {error.strerror}. Use a build made for this machine."
        ) from None
    return done.returncode, done.stdout.decode(errors="replace")
