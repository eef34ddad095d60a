"""`draftgate unload`: have a running gateway give its memory back."""

from typing import Annotated

import typer

from draftgate.cli.remote import Key, Remote, Url
from draftgate.errors import DraftgateError


def command(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Only this one. Default: all.")
    ] = None,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """Stop a running gateway's backends, until a request needs them."""
    order = {} if model is None else {"model": model}
    reply = Remote(url, api_key).call("unload", expected="unloaded", body=order)
    for name in reply["unloaded"]:
        typer.echo(f"{name} is unloaded. The next request loads it again.")
    if in_use := reply.get("in_use"):
        names = ", ".join(in_use)
        raise DraftgateError(f"a new request has come for {names}. Stop its client, and try again.")
