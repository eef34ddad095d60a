"""`draftgate serve`: run the gateway from a config."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from draftgate.config.load import DEFAULT_PATH, load_config


def command(
    config: Annotated[Path, typer.Option(metavar="FILE", help="The config.")] = DEFAULT_PATH,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Overrides the config's address.")
    ] = None,
) -> None:
    """Run the gateway. SIGHUP reloads the config, and SIGTERM drains."""
    read = partial(load_config, config, listen)
    settings = read()
    from draftgate.service.server import run_forever, serve

    run_forever(serve(settings, reread=read))
