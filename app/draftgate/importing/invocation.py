"""A llama-server invocation found in pasted text."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from draftgate.config.fields import plain_dashes
from draftgate.engine import flags
from draftgate.engine.llama_args import LlamaArgs, Option
from draftgate.engine.variables import lift_variables


@dataclass
class Invocation:
    binary: str | None
    tokens: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    notices: list[str] = field(default_factory=list)

    @property
    def args(self) -> LlamaArgs:
        """With the flags that variables stand for."""
        return lift_variables(LlamaArgs(map(plain_dashes, self.tokens)), self.env)[0]

    def set_args(self, args: LlamaArgs) -> None:
        self.tokens, self.env = list(args.tokens), lift_variables(LlamaArgs(), self.env)[1]

    def move_paths(self, move: Callable[[str], str]) -> None:
        def moved(option: Option) -> Option:
            if option.name not in flags.PATHS or not option.values:
                return option
            first, *rest = option.values
            paths = first.split(",") if option.name in flags.ADAPTERS else [first]
            return Option(option.flag, (",".join(map(move, paths)), *rest))

        self.set_args(LlamaArgs.of(map(moved, self.args.options)))


def is_relative(path: str) -> bool:
    """On any system, since the text may come from another."""
    return not re.match(r"[/\\~$%]|[A-Za-z]:", path)


def join_path(folder: str, path: str) -> str:
    if not folder or not is_relative(path):
        return path
    separator = "\\" if "\\" in folder + path else "/"
    return folder.rstrip("/\\") + separator + re.sub(r"^\.[/\\]+", "", path)
