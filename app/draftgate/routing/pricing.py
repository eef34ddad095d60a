"""What a request would cost on each profile: now, and over the rest of its conversation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from draftgate.routing import features as f
from draftgate.routing.knowledge import Knowledge, Record, point_of
from draftgate.routing.outlook import Outlook, Prospect
from draftgate.routing.traffic import stage_of
from draftgate.routing.types import Option, Situation, Snapshot

UNKNOWN_PACE = math.log(1 / 30)  # log seconds per token
UNKNOWN_VARIANCE = 0.6**2
SLOWEST_USUAL = math.log(1 / 10)  # under this, another profile is likely to be quicker
MOST_GAIN = math.log(2.0)  # of a drafter over speculation off, as a first guess
LUCKY_TURNS = 3.0  # for which a conversation's luck is counted on


@dataclass(slots=True)
class Quote:
    option: Option
    record: Record
    known: bool  # the profile has been measured somewhere
    log_pace: float
    variance: float  # of `log_pace`
    pace: float = 0.0  # expected seconds per token
    wait: float = 0.0  # for a slot
    load: float = 0.0
    prefill: float = 0.0  # with any hand-off
    steady: float = 0.0  # seconds that it would take with the cache and a slot at hand
    seconds: float = 0.0  # to finish
    future: float = 0.0  # seconds of the conversation's later turns
    score: float = 0.0  # all that counts in the choice
    bias: float = 0.0  # the part of `log_pace` that is down to this conversation
    handed_off: bool = False
    reread: bool = False


@dataclass(slots=True)
class Quotes:
    situation: Situation
    all: list[Quote]
    tokens: float  # expected
    context: int
    prospect: Prospect

    def find(self, profile: str) -> Quote | None:
        return next((quote for quote in self.all if quote.option.profile == profile), None)


class Pricing:
    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self.outlook = Outlook(knowledge)

    def quote(
        self,
        situation: Situation,
        snapshot: Snapshot,
        options: Sequence[Option],
        tokens: float,
        generated: int = 0,
    ) -> Quotes:
        """For `tokens` more, after those already `generated`."""
        context = situation.context + generated
        load = snapshot.running + 1
        prospect = self.outlook.prospect(situation, stage_of(situation), snapshot.options, load)
        point = point_of(situation, context + tokens / 2, load)
        quotes = self._paces(situation, options, point, tokens * (1 + prospect.goes_on))
        held = min(context, max([max(o.cached, o.movable) for o in snapshot.options]))
        for quote in quotes:
            self._time(quote, context, held, tokens, load)
        self._futures(quotes, prospect, context + tokens, tokens)
        return Quotes(situation, quotes, tokens, context, prospect)

    def fetch_seconds(self, option: Option, context: float, cached: float) -> float:
        """To bring a conversation's cache, of which it holds a part, up to date on a backend."""
        reread = self._knowledge.prefill.seconds(option.profile, context - cached, cached)
        return min(reread, self._knowledge.handoff_seconds(context)) if option.handoff else reread

    def _paces(
        self, situation: Situation, options: Sequence[Option], point: f.Point, tokens: float
    ) -> list[Quote]:
        conversation = self._knowledge.traffic.conversation(situation.conversation)
        common = f.encode(point)
        quotes = []
        for option in options:
            record = self._knowledge.records[option.profile]
            model = record.decode
            quote = Quote(option, record, bool(model.samples), UNKNOWN_PACE, UNKNOWN_VARIANCE)
            quotes.append(quote)
            quote.reread = option.movable > option.cached and self._rereads(quote, point, tokens)
            quote.handed_off = (option.movable > option.cached and not quote.reread) or bool(
                conversation and option.cached and conversation.blind == option.backend
            )
            if not quote.known:
                continue
            features = common if point.load == 1 else f.encode(_crowded(point, option))
            if quote.handed_off:
                features = [*features, (f.HANDED_OFF, 1.0)]
                quote.bias = model.handoff_effect
            quote.log_pace, quote.variance = model.predict(point.depth, features)
            if conversation and (luck := conversation.luck.get(option.profile)):
                luck /= 1 if conversation.content is situation.content else 2
                quote.log_pace += luck
                quote.bias += luck
            quote.pace = math.exp(quote.log_pace + (quote.variance + model.noise) / 2)
        for quote in quotes:
            if not quote.known:
                self._guess(quote, quotes, point)
        return quotes

    def _rereads(self, quote: Quote, point: f.Point, tokens: float) -> bool:
        """A short prompt is better read again than kept from a drafter that needs to see it."""
        knowledge, option, model = self._knowledge, quote.option, quote.record.decode
        if not knowledge.prefill.measured:
            return False
        handoff = knowledge.handoff_seconds(option.movable)
        if quote.known and model.handoff_effect > 0.05:
            handoff += tokens * math.exp(model.typical(point)) * math.expm1(model.handoff_effect)
        missing = option.movable - option.cached
        return knowledge.prefill.seconds(option.profile, missing, option.cached) < handoff

    def _guess(self, quote: Quote, quotes: list[Quote], point: f.Point) -> None:
        """An untried profile is like the best tried one, unless that one looks collapsed."""
        measured = [r.decode for r in self._knowledge.records.values() if r.decode.samples]
        if measured:
            known = [other.log_pace for other in quotes if other.known]
            pace = min(known or [model.typical(point) for model in measured])
            if quote.record.profile.baseline:
                easy = point._replace(depth=1.0, follow_up=False)
                pace = min(pace, MOST_GAIN + min(model.typical(easy) for model in measured))
                pace = min(pace, (pace + SLOWEST_USUAL) / 2)
            quote.log_pace = pace
        quote.pace = math.exp(quote.log_pace + quote.variance / 2)

    @staticmethod
    def reguess(rivals: list[Quote], stretch: tuple[int, float], own: Quote) -> None:
        """With nothing else measured, the running attempt is all there is to guess from."""
        for rival in rivals:
            if not rival.known and not own.known:
                seen = math.log(stretch[1] / max(1, stretch[0]))
                rival.log_pace = min(seen, (seen + SLOWEST_USUAL) / 2)
                rival.pace = math.exp(rival.log_pace)

    def _time(self, quote: Quote, context: int, held: int, tokens: float, load: int) -> None:
        knowledge, option = self._knowledge, quote.option
        name, prefill = option.profile, knowledge.prefill
        decode = tokens * quote.pace
        fresh = prefill.seconds(name, context - held, held, load)
        cached = min(context, option.cached if quote.reread else max(option.cached, option.movable))
        quote.steady = fresh + decode
        quote.prefill = (
            fresh if cached == held else prefill.seconds(name, context - cached, cached, load)
        )
        if option.movable > option.cached and not quote.reread:
            quote.prefill += knowledge.handoff_seconds(option.movable)
        if not option.resident:
            quote.load = knowledge.load_seconds(name)
        slots = max(1, option.slots)
        if (ahead := option.running + option.waiting - slots) >= 0:
            quote.wait = (ahead + 0.8) / slots * quote.steady
        quote.seconds = quote.wait + quote.load + quote.prefill + decode

    def _futures(self, quotes: list[Quote], prospect: Prospect, end: float, tokens: float) -> None:
        unknown = min(prospect.seconds.values(), default=0.0)
        lasting = min(LUCKY_TURNS, prospect.turns) * tokens
        for quote in quotes:
            quote.future = prospect.seconds.get(quote.option.profile, unknown)
            quote.future += lasting * quote.pace * (1 - math.exp(-quote.bias))
        # The way back to the best place is short where that still holds most of the cache.
        home = min(quotes, key=lambda quote: quote.future)
        if home.option.resident and len(quotes) > 1:
            back = prospect.goes_on * self.fetch_seconds(home.option, end, home.option.cached)
            for quote in quotes:
                if not quote.option.evicts:
                    quote.future = min(quote.future, home.future + back)
        for quote in quotes:
            quote.score = quote.seconds + quote.future


def _crowded(point: f.Point, option: Option) -> f.Point:
    """Judge a backend as if the other streams chose it too, as far as it has slots.

    Alone on a second process, a stream takes more than its share of the device, and looks quick
    at the others' expense.
    """
    load = point.load - (option.running >= option.slots)  # then it starts when one has ended
    if load <= 1:
        return point._replace(load=1.0)
    return point._replace(load=load, apart=max(0.0, load - option.slots) / (load - 1))
