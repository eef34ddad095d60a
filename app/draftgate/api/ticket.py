"""A request's ticket for the queue: its conversation, its size, and what may serve it."""

import orjson

from draftgate import clock
from draftgate.api.call import Call
from draftgate.engine.client.server import Server
from draftgate.engine.client.text import apply_template, tokenize
from draftgate.engine.client.upstream import UpstreamError
from draftgate.policy.prompts.content import guess_content
from draftgate.policy.prompts.conversations import Match
from draftgate.policy.prompts.prompt import Prompt
from draftgate.policy.types import SMALLEST_BAND, Situation
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.queue.lease import Ticket

LONGEST_USUAL_ANSWER = 1024
# Text may hold this many times more or fewer tokens than its length suggests.
ESTIMATE_ERROR = 4


async def make_ticket(
    model: ServedModel, pin: str | None, call: Call, prompt: Prompt, *, rescue: bool
) -> Ticket:
    match, outline = model.conversations.recognise(prompt, call.session), call.outline
    if call.may_be_refused and (server := _awake_server(model)):
        call = await call.mended_for(server)
    call = _likely_form(model, call)
    if pin is None and not prompt.images and _needs_exact_count(model, match):
        match.context = await _count_tokens(model, call) or match.context
    if not call.uses_cache:
        match.shared = match.head_tokens = 0
    situation = Situation(
        conversation=match.conversation,
        context=match.context,
        turn=prompt.turn,
        content=guess_content(prompt),
        temperature=call.temperature,
        images=prompt.images > 0,
        tools=prompt.tools,
        max_tokens=call.max_tokens,
        rescuable=rescue and call.continuable,
        needs_baseline=call.logprobs,
        pin=pin,
    )
    recall = call.recall_of_history() if situation.turn and not prompt.images else None
    return Ticket(model, situation, match, recall, outline=outline)


def _likely_form(model: ServedModel, call: Call) -> Call:
    """As its first llama-server would get it. A model's profiles seldom differ in that."""
    hosts = (backend.server or backend.plan.launch for backend in model.backends.values())
    dialect = next((h.dialect for h in hosts if h and h.dialect.has_native_routes), None)
    return call.form_for(dialect, toggled=False) if dialect else call


def _needs_exact_count(model: ServedModel, match: Match) -> bool:
    """To calibrate the estimate, or where its error could cross a profile's `max_context`."""
    estimated = match.context - match.shared
    if len(model.plans) > 1 and estimated > SMALLEST_BAND and not model.conversations.is_calibrated:
        return True
    least = match.shared + estimated // ESTIMATE_ERROR
    most = match.shared + estimated * ESTIMATE_ERROR + LONGEST_USUAL_ANSWER
    return any(least <= (plan.config.max_context or -1) <= most for plan in model.plans.values())


def _awake_server(model: ServedModel) -> Server | None:
    """Asking a sleeping backend would wake it, perhaps for nothing."""
    now = clock.now()
    ready = (b for b in model.backends.values() if b.state is State.READY and b.responsive)
    servers = (backend.server for backend in ready if not backend.is_asleep(now))
    return next((each for each in servers if each and each.dialect.has_native_routes), None)


async def _count_tokens(model: ServedModel, call: Call) -> int | None:
    if (server := _awake_server(model)) is None:
        return None
    call = call.form_for(server.dialect, toggled=True)  # any chat form has the same prompt
    if call.codec.name not in ("chat", "completions"):
        return None
    try:
        if call.codec.name == "completions":
            text = orjson.loads(call.encoded)["prompt"]
        else:
            text = await apply_template(server.upstream, call.encoded)
        return len(await tokenize(server.upstream, text, add_special=True))
    except UpstreamError:
        return None
