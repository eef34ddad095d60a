"""A llama-server invocation, as a reader finds it in a file."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from draftgate.config.fields import plain_args
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.variables import flag_for, lift_variables

WAY_OUT = (
    "To be sure, paste the running server's command line (`pgrep -a llama-server`), after any "
    "LLAMA_ variables that it has."
)

# Stands for the script's own folder, which is taken to be the config's. Unlike a plain `.`, it is
# not moved by a later `cd`.
OWN_FOLDER = "././."

Move = Callable[[str], str]


@dataclass
class Invocation:
    binary: str | None
    tokens: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    where: str = ""  # the file and the line
    notices: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why it may differ from what really runs
    unresolved: list[str] = field(default_factory=list, repr=False)  # variables that have no value
    moves: list[Move] = field(default_factory=list)  # turn a path as written into this machine's
    entry: str | None = None  # its name in a file of several. A fault in it only leaves it out.
    names: list[str] = field(default_factory=list)  # that clients ask for, if not its --alias
    model_keys: dict[str, object] = field(default_factory=dict)  # as in a ServerCommand
    top_keys: dict[str, object] = field(default_factory=dict)
    sees_cache: bool = True  # whether it can see this machine's Hugging Face models

    @property
    def args(self) -> LlamaArgs:
        """With the flags that variables stand for."""
        return lift_variables(plain_args(self.tokens), self.env)[0]

    def warn(self, text: str) -> None:
        self.notices.append(f"warning: {self.where}: {text}")

    def listen_on(self, host: str, port: str | None) -> None:
        address = ("--host", "--port")
        kept = plain_args(self.tokens).without(*address)
        self.tokens = [*kept.tokens, "--host", host, *(["--port", port] if port else [])]
        self.env = {k: v for k, v in self.env.items() if flag_for(k) not in address}

    def run_in(self, folder: str) -> None:
        self.moves.append(lambda path: seen_from(folder, path))
        if self.binary and re.search(r"[/\\]", self.binary):
            self.binary = seen_from(folder, self.binary)

    def moved(self, path: str) -> str:
        for move in self.moves:
            path = move(path)
        return path

    def unresolved_in(self, *words: str) -> list[str]:
        text = "\0".join(words)
        return [written for written in dict.fromkeys(self.unresolved) if written in text]


def is_relative(path: str) -> bool:
    """On any system, since the text may come from another."""
    return not re.match(r"[/\\~$%]|[A-Za-z]:", path)


def seen_from(folder: str, path: str) -> str:
    return path.replace(OWN_FOLDER, ".") if path.startswith(OWN_FOLDER) else join_path(folder, path)


def join_path(folder: str, path: str) -> str:
    if not folder or not is_relative(path) or path.startswith(OWN_FOLDER):
        return path
    if path == ".":
        return folder
    separator = "\\" if "\\" in folder + path else "/"
    return folder.rstrip("/\\") + separator + re.sub(r"^\.[/\\]+", "", path)
