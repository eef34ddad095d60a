"""`draftgate demo`: fetch llama-server and small models, serve them, and show routing at work."""

from importlib.util import find_spec
from typing import Annotated

import typer

from draftgate.errors import DraftgateError

_DEMO_PACKAGES = {
    "gguf": "gguf",
    "numpy": "numpy",
    "rattler": "py-rattler",
}


def command(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: 127.0.0.1:8080.")
    ] = None,
    no_tour: Annotated[
        bool, typer.Option("--no-tour", help="Serve without sending any request.")
    ] = False,
) -> None:
    """Fetch llama-server and small models, serve them, and show routing at work."""
    if missing := [package for name, package in _DEMO_PACKAGES.items() if not find_spec(name)]:
        raise DraftgateError(
            f"the demo needs packages that serving does not: {', '.join(missing)}.\n"
            'Install draftgate with its demo extra. In a checkout: pip install ".[demo]"'
        )
    from draftgate.demo.show import show_demo

    show_demo(listen, tour=not no_tour)
