"""/v1/completions."""

from typing import Any

from draftgate import loose
from draftgate.api.wire.answer import Partial
from draftgate.api.wire.choices import ChoicesAnswer
from draftgate.api.wire.codec import Codec, canonical_json, invalid
from draftgate.policy.prompts.prompt import Message, Prompt

# A raw prompt has no messages, so a longer one is recognised by its leading blocks.
BLOCK = 512


class CompletionAnswer(ChoicesAnswer):
    def _output(self, choice: dict[str, Any]) -> tuple[str, str, bool]:
        return loose.text(choice.get("text")), "", False

    def whole(self) -> dict[str, Any]:
        return self._reply("text_completion", {**self._choice, "text": "".join(self._pieces)})


class Completions(Codec):
    name = "completions"
    path = "/v1/completions"
    limits = ("n_predict", "max_completion_tokens", "max_tokens")
    answer = CompletionAnswer
    has_timings = True

    def read_prompt(self, body: dict[str, Any]) -> Prompt:
        given = body.get("prompt")
        if not isinstance(given, str | list | dict):
            raise invalid("`prompt` must be a string or a list.")
        text = given if isinstance(given, str) else canonical_json(given)
        blocks = (text[at : at + BLOCK] for at in range(0, len(text), BLOCK))
        return Prompt(messages=[Message("user", block) for block in blocks])

    def continued(self, body: dict[str, Any], partial: Partial) -> dict[str, Any] | None:
        prompt = body["prompt"]
        return {**body, "prompt": prompt + partial.text} if isinstance(prompt, str) else None
