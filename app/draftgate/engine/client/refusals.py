"""What llama-server's 500 can mean, besides a fault of its own."""

from collections.abc import Mapping
from typing import Any

from draftgate import loose
from draftgate.engine.client.text import apply_template
from draftgate.engine.client.upstream import Upstream, UpstreamError


def is_crowded(error: Mapping[str, Any]) -> bool:
    """Whether the slots together ran out of the KV cache that they share."""
    return loose.text(error.get("message")).startswith("Context size has been exceeded")


async def is_malformed(upstream: Upstream, chat: bytes) -> bool:
    """Whether a request fails before any model runs, as it then would on every try."""
    try:
        await apply_template(upstream, chat)
    except UpstreamError as error:
        return error.status in (400, 500)
    return False
