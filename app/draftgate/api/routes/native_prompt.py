"""A prompt on llama-server's own completion routes. It is only passed on, and its cache kept."""

from dataclasses import dataclass
from typing import Any

from draftgate import clock
from draftgate.api.call import Call, read_call
from draftgate.api.client import Client
from draftgate.api.wire.codec import canonical_json
from draftgate.api.wire.completions import Completions
from draftgate.engine.client import routes
from draftgate.engine.client.timings import timings_at_the_end
from draftgate.errors import RequestError
from draftgate.policy.prompts.conversations import Match
from draftgate.policy.prompts.prompt import Message, Prompt
from draftgate.pool.models.model import ServedModel
from draftgate.pool.pool import Pool
from draftgate.pool.queue.lease import Lease
from draftgate.pool.queue.outcome import settle_the_cache

TAIL = 8192  # bytes; the timings are the last field of a stream's last event


class _Native(Completions):
    path = routes.COMPLETE[0]
    limits = Completions.limits[::-1]  # a recall sets the last, which every build knows here


class _Infill(_Native):
    path = routes.INFILL

    def read_prompt(self, body: dict[str, Any]) -> Prompt:
        """An editor changes the text at its cursor with each request, and other files seldom."""
        prompt = super().read_prompt({"prompt": body.get("input_extra") or ""})
        at_the_cursor = [body.get(name) for name in ("input_prefix", "prompt", "input_suffix")]
        prompt.messages.append(Message("user", canonical_json(at_the_cursor)))
        return prompt


_CODECS = dict.fromkeys(routes.COMPLETE, _Native()) | {routes.INFILL: _Infill()}


@dataclass(slots=True)
class NativePrompt:
    call: Call
    match: Match
    _tail: bytes = b""

    def keep_tail(self, part_of_the_reply: bytes) -> None:
        self._tail = self._tail[-TAIL:] + part_of_the_reply

    def record_cache(self, pool: Pool, lease: Lease) -> None:
        seen, model, now = timings_at_the_end(self._tail), lease.ticket.model, clock.now()
        if not seen.generated:
            return
        seen.finished, recall = True, self.call.recall()
        model.conversations.record(
            self.match, seen.prompt_tokens + seen.cached_tokens, seen.generated
        )
        can_move = pool.handoffs.is_possible(lease.backend) and model.trust.steps_back
        settle_the_cache(lease, self.match, seen, recall if can_move else None, now)
        pool.warmer.note(lease, seen, recall, now)


def native_prompt(
    model: ServedModel, client: Client, body: dict[str, Any] | bytes
) -> NativePrompt | None:
    """None for any other request, and for one that leaves no single cache."""
    if client.path not in _CODECS or not isinstance(body, dict):
        return None
    try:
        call, prompt = read_call(_CODECS[client.path], dict(body), client.headers)
    except RequestError:  # the backend answers that in its own words
        return None
    if call.choices > 1 or not call.uses_cache:
        return None
    return NativePrompt(call, model.conversations.recognise(prompt, call.session))
