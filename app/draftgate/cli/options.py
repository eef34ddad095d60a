"""Arguments that several commands take."""

import os
from pathlib import Path
from typing import Annotated

import typer

from draftgate.config.command import config_from_command
from draftgate.config.load import DEFAULT_PATH, load_config
from draftgate.config.schema import Config
from draftgate.errors import ConfigError

Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[COMMAND]...", help="A llama-server command, as for run."),
]
ModelNames = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this model.")]


def read_config(words: list[str] | None, path: Path | None, *, listens: bool = False) -> Config:
    if words and path:
        raise ConfigError("give either --config or a llama-server command, not both.")
    if words:
        return config_from_command(words, os.environ, Path.cwd(), listens=listens)[0]
    return load_config(path or DEFAULT_PATH)
