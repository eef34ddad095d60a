"""How a build turns /v1/messages and /v1/responses into chat, where builds differ.

The gateway converts these requests itself, and must arrive at the same prompt and the same reply.
"""

from dataclasses import dataclass

REASONING = "reasoning_content"
PRESERVE_REASONING = "--reasoning-preserve"
THINKING_BUDGET = "thinking_budget_tokens"


@dataclass(frozen=True, slots=True)
class Conversion:
    # /v1/messages.
    passes_template_settings: bool = False
    passes_result_images: bool = False
    names_stop_strings: bool = True  # which a chat reply does not
    # /v1/responses.
    joins_answer_items: bool = True  # one answer's reasoning, text and calls make one message
    passes_effort: bool = False
    gives_calls_an_item_id: bool = False  # beside their `call_id`
    times_streams: bool = False
