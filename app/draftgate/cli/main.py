"""The `draftgate` command."""

import importlib
import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from draftgate import __version__
from draftgate.errors import DraftgateError

# Command name -> module under draftgate.cli with a function `command`.
COMMANDS = {
    "run": "run",
    "serve": "serve",
    "demo": "demo",
    "import": "import_",
    "doctor": "doctor",
    "drafters": "drafters",
    "tune": "tune",
    "status": "status",
    "logs": "logs",
    "report": "report",
    "unload": "unload",
    "simulate": "simulate",
}
# These end in a llama-server command, whose flags are not ours to parse.
TAKE_A_COMMAND = {"run", "doctor", "drafters", "tune"}


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"draftgate {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve a llama-server command on its fastest speculative config, and show the gain."""


def build_app(only: str | None = None) -> typer.Typer:
    """Load just the command asked for, so that serving never imports the others."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # its rich help gives every switch a type
    )
    app.callback()(_root)
    for name, module in COMMANDS.items():
        if only in COMMANDS and name != only:
            continue
        settings = {"allow_interspersed_args": name not in TAKE_A_COMMAND}
        command = importlib.import_module(f"draftgate.cli.{module}").command
        summary = (command.__doc__ or "").partition("\n")[0]  # or the list cuts it short
        app.command(name, context_settings=settings, short_help=summary)(command)
    return app


def _reopen_closed_streams() -> None:
    """Or a socket would take such a descriptor, and libuv aborts when it closes one of them."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def main(argv: list[str] | None = None) -> None:
    _reopen_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page may lack a name's letters
    args = sys.argv[1:] if argv is None else argv
    try:
        build_app(args[0] if args else None)(args, prog_name="draftgate")
    except DraftgateError as error:
        print(f"draftgate: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
