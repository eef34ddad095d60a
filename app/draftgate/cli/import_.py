"""`draftgate import`"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from draftgate.config.text import printable, read_stream, read_text
from draftgate.importing.conversion import import_config
from draftgate.importing.shells import Shell
from draftgate.importing.source import MAX_BYTES


def command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="What to read; - for standard input.")
    ],
    shell: Annotated[
        Shell | None,
        typer.Option(case_sensitive=False, help="Whose quoting to read. Default: guessed."),
    ] = None,
    llama_server: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Write the config for this binary, not the pasted one."),
    ] = None,
) -> None:
    """Write a config from commands, scripts, llama-swap, presets, Compose or systemd."""
    texts = [_read(name) for name in files]
    config, notices = import_config(
        texts, os.environ, Path.cwd(), shell=shell, llama_server=llama_server
    )
    for notice in notices:
        print(printable(notice), file=sys.stderr)
    # Bytes, as a redirected stream on Windows would otherwise get a legacy code page.
    sys.stdout.buffer.write(config.encode())


def _read(name: str) -> tuple[str, str]:
    if name != "-":
        return name, read_text(Path(name), MAX_BYTES)
    if sys.stdin.isatty():
        end = "Ctrl-Z and Enter" if os.name == "nt" else "Ctrl-D"
        print(f"Paste the commands, then press {end} on an empty line.", file=sys.stderr)
    return "standard input", read_stream(sys.stdin.buffer, "standard input", MAX_BYTES)
