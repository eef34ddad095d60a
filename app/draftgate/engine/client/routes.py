"""llama-server's routes besides the four that are routed, and which of them clients may reach.

Only those named here are passed on, since others read slot files, change settings or run tools.
"""

import re

PROPS, SLOTS, ADAPTERS = "/props", "/slots", "/lora-adapters"
CONTROL = "/v1/chat/completions/control"
TAKE_A_FORM = frozenset({"/v1/audio/transcriptions", "/audio/transcriptions"})
COMPLETE, INFILL = ("/completion", "/completions"), "/infill"
NEED_A_SLOT = TAKE_A_FORM | {
    *("/v1/embeddings", "/embeddings", "/embedding", *COMPLETE, INFILL),
    *("/v1/rerank", "/v1/reranking", "/rerank", "/reranking"),
}
# These need no slot either. Each has the name of the API whose prompt it takes.
TAKE_A_PROMPT = {
    "/apply-template": "chat",
    "/v1/chat/completions/input_tokens": "chat",
    "/chat/completions/input_tokens": "chat",
    "/v1/responses/input_tokens": "responses",
    "/responses/input_tokens": "responses",
    "/v1/messages/count_tokens": "messages",
}
NEED_NO_SLOT = frozenset({*TAKE_A_PROMPT, "/tokenize", "/detokenize"})
# The files of its chat page.
PAGE = re.compile(
    r"/(?!v1/|slots|draftgate/)"
    r"(?:(?:[\w-]+/){0,6}[\w-]+(?:\.[\w-]+)*\.(?:html|js|css|json|svg|png|ico|woff2?|webmanifest))?",
    re.ASCII,
)
_WHY_CLOSED = {
    "/slots": "the gateway saves and restores slots itself",
    "/lora-adapters": "it would change one backend and not the others",
    "/v1/stream": "an answer may move between backends, so none can resume it",
    "/tools": "it would run tools on this machine",
    "/cors-proxy": "it would fetch any address for a client",
}


def why_closed(path: str) -> str | None:
    return next((why for start, why in _WHY_CLOSED.items() if path.startswith(start)), None)
