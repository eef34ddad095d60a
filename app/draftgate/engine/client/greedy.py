"""Greedy runs token by token, with the probabilities behind them. All raise UpstreamError."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from draftgate import loose
from draftgate.engine.client.server import Server
from draftgate.engine.client.text import apply_template, tokenize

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
        upstream, text = self.server.upstream, loose.text(body.get("prompt"))
        if "messages" in body:
            text = await apply_template(upstream, dict(body), self.timeout)
        return await tokenize(upstream, text, add_special=True, timeout=self.timeout)

    async def write(
        self, prompt: list[int], count: int, ranks: int = 0
    ) -> tuple[list[int], list[Ranks]]:
        """The tokens, and the `ranks` likeliest at as many of their places as can be trusted."""
        asked = {"prompt": prompt, "n_predict": count, "n_probs": ranks, "return_tokens": True}
        reply = await self._post("/completion", {**_UNSTEERED, **self.fields, **asked})
        places = [dict(place) for place in likeliest_tokens(reply)]
        if not isinstance(tokens := reply.get("tokens"), list) or not tokens:
            text = loose.text(reply.get("content"))  # ik_llama.cpp gives text alone
            return await tokenize(self.server.upstream, text, timeout=self.timeout), places[:1]
        # Drafted tokens have no probabilities, and half a character shares its entry with the rest.
        is_whole = len(places) == len(tokens)
        is_drafted = loose.mapping(reply.get("timings")).get("draft_n")
        return tokens, places if is_whole and not is_drafted else []

    async def name_in(self, ranks: Ranks, token: int) -> Hashable:
        """ik_llama.cpp names a token by its text."""
        if not any(isinstance(name, str) for name in ranks):
            return token
        return loose.text((await self._post("/detokenize", {"tokens": [token]})).get("content"))

    async def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        return loose.mapping(await self.server.upstream.post(path, body, self.timeout))


def likeliest_tokens(reply: Mapping[str, Any]) -> Iterator[list[tuple[Hashable, float]]]:
    """For each place in a reply, its likeliest tokens and the logs of their probabilities."""
    for place in loose.mappings(reply.get("completion_probabilities")):
        by_id, by_text = (loose.mappings(place.get(key)) for key in ("top_logprobs", "probs"))
        logs = [(each.get("id"), each.get("logprob")) for each in by_id]
        odds = [(each.get("tok_str"), loose.amount(each.get("prob"))) for each in by_text]
        logs += [(name, math.log(p)) for name, p in odds if p]
        yield [(name, log) for name, log in logs if isinstance(log, int | float)]
