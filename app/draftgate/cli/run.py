"""`draftgate run`: serve the llama-server command that a user already has."""

import os
from pathlib import Path
from typing import Annotated

import typer

from draftgate.config.command import config_from_command


def command(
    argv: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="A llama-server command, as it is.")
    ],
) -> None:
    """Serve the llama-server command that you already have, with no config file."""
    config, _ = config_from_command(argv, os.environ, Path.cwd())
    from draftgate.service.server import run_forever, serve

    run_forever(serve(config, purpose="run"))
