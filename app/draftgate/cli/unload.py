"""`draftgate unload`: have a running gateway give its memory back."""

from typing import Annotated

import typer

from draftgate.cli.remote import Key, Remote, Url, every_gateway, serving
from draftgate.errors import DraftgateError


def command(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Only this one. Default: all.")
    ] = None,
    url: Url = None,
    api_key: Key = None,
) -> None:
    """Stop the running gateways' backends, until a request needs them."""
    gateways, in_use = every_gateway(url, api_key), []
    orders: list[tuple[Remote, dict[str, str]]] = [(gateway, {}) for gateway in gateways]
    if model is not None:
        orders = [(gateway, {"model": name}) for gateway, name in serving(gateways, [model])]
    for gateway, order in orders:
        reply = gateway.call("unload", expected="unloaded", body=order)
        for name in reply["unloaded"]:
            typer.echo(f"{name} is unloaded. The next request loads it again.")
        in_use += reply["in_use"]
    if in_use:
        names = ", ".join(in_use)
        raise DraftgateError(f"a new request has come for {names}. Stop its client, and try again.")
