"""Reads a preset file that comes without the router command that would name it."""

from draftgate.config.schema import Address
from draftgate.importing.invocation import Invocation


def read_preset(name: str) -> Invocation:
    """As the plainest router that could serve it."""
    notice = (
        f"a preset does not hold the router's address, so this listens on {Address()}. "
        "Import the router's command too, to keep its address, keys and flags."
    )
    tokens = ["--models-preset", name, "--port", str(Address().port)]
    return Invocation(None, tokens, {}, where=name, notices=[notice])
