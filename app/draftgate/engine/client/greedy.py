"""Greedy runs token by token, with the probabilities behind them. All raise UpstreamError."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from draftgate import loose
from draftgate.engine.client.server import Server
from draftgate.engine.client.upstream import UpstreamError

# The probabilities are the model's own, so nothing of the user's command may steer the choice.
_UNSTEERED = {
    **dict.fromkeys(("temperature", "presence_penalty", "frequency_penalty", "mirostat"), 0),
    **{"repeat_penalty": 1, "dry_multiplier": 0, "xtc_probability": 0, "ignore_eos": False},
}

Ranks = dict[Hashable, float]  # the log of each likely token's probability


@dataclass(frozen=True, slots=True)
class Greedy:
    server: Server
    fields: Mapping[str, float]  # the toggle
    timeout: float

    async def prompt_of(self, body: Mapping[str, Any]) -> list[int]:
        """The tokens that a chat or a text completion begins with."""
        if "messages" in body:
            body = await self._post("/apply-template", body)
        return await self._tokenize(loose.text(body.get("prompt")), add_special=True)

    async def write(
        self, prompt: list[int], count: int, ranks: int = 0
    ) -> tuple[list[int], list[Ranks]]:
        """The tokens, and the `ranks` likeliest at as many of their places as can be trusted."""
        asked = {"prompt": prompt, "n_predict": count, "n_probs": ranks, "return_tokens": True}
        reply = await self._post("/completion", {**_UNSTEERED, **self.fields, **asked})
        places = list(map(_ranks, loose.mappings(reply.get("completion_probabilities"))))
        if not isinstance(tokens := reply.get("tokens"), list) or not tokens:
            # ik_llama.cpp gives text alone.
            return await self._tokenize(loose.text(reply.get("content"))), places[:1]
        # Drafted tokens have no probabilities, and half a character shares its entry with the rest.
        is_whole = len(places) == len(tokens)
        is_drafted = loose.mapping(reply.get("timings")).get("draft_n")
        return tokens, places if is_whole and not is_drafted else []

    async def name_in(self, ranks: Ranks, token: int) -> Hashable:
        """ik_llama.cpp names a token by its text."""
        if not any(isinstance(name, str) for name in ranks):
            return token
        return loose.text((await self._post("/detokenize", {"tokens": [token]})).get("content"))

    async def _tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        reply = await self._post("/tokenize", {"content": text, "add_special": add_special})
        if not isinstance(tokens := reply.get("tokens"), list):
            raise UpstreamError("/tokenize gave no tokens", 200)
        return tokens

    async def _post(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        return loose.mapping(await self.server.upstream.post(path, dict(body), self.timeout))


def _ranks(place: dict[str, Any]) -> Ranks:
    by_text = loose.mappings(place.get("probs"))
    return {each["id"]: each["logprob"] for each in loose.mappings(place.get("top_logprobs"))} | {
        each["tok_str"]: math.log(each["prob"]) for each in by_text if each["prob"]
    }
