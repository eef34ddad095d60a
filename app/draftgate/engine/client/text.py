"""A server's chat template and tokenizer. Every call here raises UpstreamError."""

from typing import Any

from draftgate import loose
from draftgate.engine.client.upstream import Upstream, UpstreamError

TIMEOUT = 3.0


async def apply_template(
    upstream: Upstream, chat: bytes | dict[str, Any], timeout: float = TIMEOUT
) -> str:
    reply = await upstream.post("/apply-template", chat, timeout)
    return loose.text(loose.mapping(reply).get("prompt"))


async def tokenize(
    upstream: Upstream, text: object, *, add_special: bool = False, timeout: float = TIMEOUT
) -> list[int]:
    return await _tokens(upstream, {"content": text, "add_special": add_special}, timeout)


async def tokenize_on_vllm(upstream: Upstream, model: str, text: str, timeout: float) -> list[int]:
    return await _tokens(upstream, {"model": model, "prompt": text}, timeout)


async def _tokens(upstream: Upstream, request: dict[str, Any], timeout: float) -> list[int]:
    tokens = loose.mapping(await upstream.post("/tokenize", request, timeout)).get("tokens")
    if not isinstance(tokens, list):
        raise UpstreamError("its tokenizer gave no tokens", 200)
    return tokens
