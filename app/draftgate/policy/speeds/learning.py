"""Turn what a run showed into evidence."""

import math

from draftgate.policy import patience
from draftgate.policy.choice import Choice
from draftgate.policy.speeds.features import Point, point_of
from draftgate.policy.speeds.knowledge import Knowledge, Record
from draftgate.policy.speeds.structure import Sample
from draftgate.policy.types import Observation, Situation

FEWEST_STEPS = 4  # tokens; a drafter may emit fewer in one step, which has no speed
MOST_REPEATS = 4  # earlier runs that count; the turns of a long conversation must still teach
PROBE_VARIANCE = 0.5**2  # in log speed: a probe may run cold, or its prompt flatter a drafter


def from_attempt(
    knowledge: Knowledge,
    record: Record,
    situation: Situation,
    seen: Observation,
    choice: Choice | None,
) -> bool:
    """Returns whether it told anything of decode speed."""
    name = record.profile.name
    conversation = knowledge.traffic.conversation(situation.conversation)
    answer = seen.generated + (choice.generated if choice else 0)
    if conversation:
        conversation.answer = answer
        conversation.moved_to = choice.chosen.option.backend if choice and seen.handed_off else None
    if choice and (stalled := choice.stalled) and not (seen.teaches and seen.generated):
        read, load = patience.most_read(stalled), choice.snapshot.running + 1
        cached = max(0, choice.quotes.context - stalled.to_prefill)
        knowledge.prefill.add_bound(name, read, cached, load, stalled.prefill_seconds)
        return False
    if not seen.teaches:
        return False
    if seen.finished and seen.generated:
        knowledge.traffic.add_answer(situation.content, answer)
    record.table.add(situation, seen)
    point = _point(situation, seen, choice)
    sample = _sample(point, seen, knowledge.traffic.tick, choice.rival_pace if choice else math.inf)
    slowdowns, slower, spread = knowledge.slowdowns, 0.0, math.sqrt(record.decode.noise)
    alone = point.load == 1  # others' batches make a prefill slow too
    if sample and record.served and alone:
        slower = sample.value - record.decode.typical(point)
        slowdowns.add(knowledge.prefill.slower_by(name, seen), slower, spread)
    if not (alone and slowdowns.is_under_way):
        _add_prefill(knowledge, record, seen)
    if sample is None or (record.served and alone and slowdowns.explains(slower, spread)):
        return False
    if conversation:
        sample.repeats = min(MOST_REPEATS, conversation.runs.get(name, 0))
        conversation.runs[name] = conversation.runs.get(name, 0) + 1
    record.served = True
    record.decode.add(sample)
    return True


def from_replay(
    knowledge: Knowledge, record: Record, situation: Situation, seen: Observation, probe: bool
) -> None:
    """A replay or a probe. It is no part of the traffic, or of the table that users see."""
    if not seen.teaches:
        return
    point = _point(situation, seen, None)
    _add_prefill(knowledge, record, seen)
    # One that was given up had been given a fair time, however few its tokens.
    pace = math.inf if seen.finished else seen.decode_seconds / patience.TRIAL_TOKENS
    if sample := _sample(point, seen, knowledge.traffic.tick, pace):
        sample.extra_variance = PROBE_VARIANCE if probe else 0.0
        record.decode.add(sample)
        record.served |= not probe


def _add_prefill(knowledge: Knowledge, record: Record, seen: Observation) -> None:
    read = seen.prompt_tokens, seen.cached_tokens, max(1.0, seen.concurrency)
    knowledge.prefill.add(record.profile.name, *read, seen.prefill_seconds)


def _point(situation: Situation, seen: Observation, choice: Choice | None) -> Point:
    context, apart = situation.context, 0.0
    if choice:
        context, others = choice.quotes.context, choice.snapshot.running
        apart = max(0.0, 1 - choice.chosen.option.running / others) if others else 0.0
    counted = seen.prompt_tokens + seen.cached_tokens  # exact, unless the prefill was cut short
    depth = counted if 2 * counted > context else context
    point = point_of(situation, depth, seen.concurrency)
    return point._replace(apart=apart, handed_off=seen.handed_off)


def _sample(point: Point, seen: Observation, tick: int, rival_pace: float) -> Sample | None:
    if seen.generated < 1 or not 0 < seen.decode_seconds < math.inf:
        return None
    # A run cut short for being slow has few tokens, yet its time is good evidence.
    steps = max(seen.generated - 1, seen.decode_seconds / rival_pace)
    if steps < FEWEST_STEPS:
        return None
    pace = seen.decode_seconds / max(1, seen.generated - 1)
    return Sample(point, math.log(min(3600.0, max(1e-7, pace))), steps, tick)
