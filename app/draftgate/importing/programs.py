"""Tells a llama-server command from the other commands in a script."""

import re
from collections.abc import Mapping, Sequence

from draftgate.config.fields import plain_args, plain_dashes
from draftgate.config.server_command import ASSIGNMENT, WRAPPERS, program_name
from draftgate.engine.args import router
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.process.binary import SUBCOMMANDS

ENGINES = ("docker", "podman")
SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# These only show or look for a command that they are given.
MENTIONING = (
    *("echo", "printf", "write-host", "write-output", "log", "title", "rem", "man", "which"),
    *("pkill", "pgrep", "killall", "grep", "ssh"),
)
_SERVER = re.compile(r"(.*[-_])?llama[-_]server([-_.].*)?|server")
_ANOTHER_TOOL = re.compile(
    r"llama-|python|main$|kobold|whisper|sd-|vllm|ollama|hf$|huggingface|curl$|wget$|aria2"
)


def start_of_program(words: Sequence[str]) -> int:
    """Past assignments, and past whatever runs the server, such as sudo or a process's id."""
    start = next((i for i, word in enumerate(words) if not ASSIGNMENT.fullmatch(word)), 0)
    name = program_name(words[start])
    if name in MENTIONING or _is_program(words[start]):
        return start
    known = (i for i, word in enumerate(words) if _is_program(word))
    if name in (*WRAPPERS, "draftgate"):
        after = (i for i in range(start + 1, len(words)) if is_server(words[i], words[i + 1 :], {}))
        return next(known, None) or next(after, start)
    return next((i for i in known if _runs_a_model(words[i:])), start)


def unknown_wrapper(before: Sequence[str]) -> str | None:
    """Such as a secrets manager. The columns of a process list, which hold numbers, are none."""
    words = [word for word in before if not ASSIGNMENT.fullmatch(word)]
    if not words or any(re.fullmatch(r"\W*\d+\W*", word) for word in words):
        return None
    name = program_name(words[0])
    if "env" in words and any(word.startswith(("$", "`")) for word in words):
        return "env"
    is_known = name in (*WRAPPERS, "draftgate", "screen", "tmux", "then", "else", "do")
    return name if re.fullmatch(r"[a-z][\w.-]+", name) and not is_known else None


def hands_on_a_server(words: Sequence[str]) -> bool:
    """As one argument, the way that tmux and Start-Process take a command."""
    text = " ".join(words).lower()
    return bool(re.search(r"llama[-_]server\S{0,80} .{0,2000}?(\.gguf|-hf|-argumentlist)", text))


def _is_program(word: str) -> bool:
    name = program_name(word)
    is_known = name in (*ENGINES, *SHELLS, "llama") or _SERVER.fullmatch(name)
    return bool(is_known) and not ASSIGNMENT.fullmatch(word)


def _runs_a_model(words: Sequence[str]) -> bool:
    name, rest = program_name(words[0]), words[1:]
    if name in (*ENGINES, *SHELLS):
        return "run" in rest[:2] or shell_script(words) is not None
    rest = rest[1:] if rest and rest[0] in SUBCOMMANDS else rest
    return starts_with_flag(rest) and name != "server" and names_a_model(rest)


def shell_script(words: Sequence[str]) -> str | None:
    """The text that `sh -c` or `eval` would run."""
    if words[0] == "eval":
        return " ".join(words[1:])
    after = (i + 1 for i, word in enumerate(words[:-1]) if re.fullmatch(r"-[a-z]*c[a-z]*", word))
    at = next(after, None) if program_name(words[0]) in SHELLS else None
    return words[at] if at and not words[1].endswith(".sh") else None


def script_file(words: Sequence[str]) -> int | None:
    """Which word names the shell script that these run."""
    for at, word in enumerate(words):
        if re.search(r"\.(ba)?sh$", word) and " -" not in word:
            return at
        name = program_name(word)
        if not (name in (*SHELLS, *WRAPPERS) or ASSIGNMENT.fullmatch(word) or word in ("-l", "-e")):
            break
    return None


def starts_with_flag(tokens: Sequence[str]) -> bool:
    return bool(tokens) and plain_dashes(tokens[0]).startswith("-")


def names_a_model(tokens: Sequence[str]) -> bool:
    args = plain_args(tokens)
    return args.names_a_model() or args.has(*router.SOURCES)


def loads_a_gguf(tokens: Sequence[str]) -> bool:
    args = plain_args(tokens)
    is_gguf = (args.value("--model") or "").lower().endswith(".gguf")
    return is_gguf or args.has("--hf-repo", "--models-preset")


def may_be_a_server(words: Sequence[str]) -> bool:
    model = LlamaArgs(words[1:]).value("--model") or ""
    is_unnamed = words[0].startswith("$") or program_name(words[0]) in ENGINES
    return is_unnamed and (loads_a_gguf(words[1:]) or model.startswith("$"))


def is_named_server(binary: str) -> bool:
    return bool(_SERVER.fullmatch(program_name(binary)))


def is_server(binary: str, tokens: Sequence[str], env: Mapping[str, str]) -> bool:
    """A fork or a wrapper script may have any name, but not that of another tool."""
    name = program_name(binary)
    if is_named_server(binary):
        has_arguments = starts_with_flag(tokens) or loads_a_gguf(tokens)
        if tokens and not has_arguments and not tokens[0].startswith(("$", "%", "@", "!", "`")):
            return False  # prose
        return bool(tokens) or any(name.startswith("LLAMA_ARG_") for name in env)
    if re.search(r"[$%!].*(llama|server)", name):  # a variable with no value, named for the server
        return starts_with_flag(tokens) and names_a_model(tokens)
    is_another = name in MENTIONING or _ANOTHER_TOOL.match(name) or binary.startswith("-")
    return starts_with_flag(tokens) and loads_a_gguf(tokens) and not is_another
