"""What a request would cost on each profile: now, and over the rest of its conversation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from draftgate.policy.outlook import Outlook, Prospect
from draftgate.policy.speeds import features as f
from draftgate.policy.speeds.knowledge import Knowledge, Record
from draftgate.policy.speeds.traffic import stage_of
from draftgate.policy.types import Option, Situation, Snapshot

UNKNOWN_PACE = math.log(1 / 30)  # log seconds a token before any run: between a CPU and a GPU
UNKNOWN_VARIANCE = 0.6**2  # of that, or of any other guess: it may be off by a factor of two
SLOWEST_USUAL = math.log(1 / 10)  # log seconds a token; a slower drafter has probably collapsed
MOST_GAIN = math.log(2.0)  # in log speed: a drafter's usual best over speculation off
TURNS_SPLIT = 0.25  # share of later turns taken to run apart too, where the cache cannot move
REREAD_SURCHARGE = 0.5  # of a re-read for a drafter, which is certain while the gain is a forecast
READ_OVER_DECODE = 40.0  # with speculation off, a GPU reads at most about this many times as fast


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
    surcharge: float = 0.0  # for risk, and for what it would take from other requests
    reread: bool = False

    @property
    def score(self) -> float:
        """All that counts in the choice."""
        return self.seconds + self.future + self.surcharge


@dataclass(slots=True)
class Quotes:
    situation: Situation
    all: list[Quote]
    tokens: float  # expected
    context: int
    prospect: Prospect

    def find(self, profile: str | None) -> Quote | None:
        return next((quote for quote in self.all if quote.option.profile == profile), None)

    @property
    def off(self) -> Quote | None:
        return next((quote for quote in self.all if quote.record.profile.baseline), None)


def guess_baseline(log_pace: float) -> float:
    """With a drafter at this pace: the same, but a very slow drafter has probably collapsed."""
    return min(log_pace, (log_pace + SLOWEST_USUAL) / 2)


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
        point = f.point_of(situation, context, load)
        prospect = self.outlook.prospect(point, stage_of(situation), snapshot.options)
        quotes = self._paces(situation, options, point, tokens * (1 + prospect.goes_on))
        held = min(context, max([max(o.cached, o.movable) for o in snapshot.options]))
        fresh = self._knowledge.prefill.curve(context - held, held, load)
        for quote in quotes:
            self._time(quote, (context, held, fresh), tokens, load)
        if load > 1:
            _charge_for_crowding(quotes, snapshot)
            _charge_for_splitting(quotes, prospect.turns)
        untried = min(prospect.seconds.values(), default=0.0)
        for quote in quotes:
            quote.future = prospect.seconds.get(quote.option.profile, untried)
        return Quotes(situation, quotes, tokens, context, prospect)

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
            handed_off = (option.movable > option.cached and not quote.reread) or bool(
                conversation and option.cached and conversation.moved_to == option.backend
            )
            if not quote.known:
                continue
            features = common if point.load == 1 else f.encode(_crowded(point, option))
            if handed_off:
                features = [*features, (f.HANDED_OFF, 1.0)]
            quote.log_pace, quote.variance = model.predict(point, features)
            # Doubt counts against a drafter only: a probe of off errs on the slow side.
            doubt = 0.0 if model.baseline else quote.variance
            quote.pace = math.exp(quote.log_pace + (doubt + model.noise) / 2)
        for quote in quotes:
            if not quote.known:
                self._guess(quote, quotes, point)
        return quotes

    def _rereads(self, quote: Quote, point: f.Point, tokens: float) -> bool:
        """A short prompt is better read again than kept from a drafter that needs to see it."""
        option, model = quote.option, quote.record.decode
        saving = self._knowledge.handoff_saving(option.profile, option.movable, option.cached)
        if quote.known and (blind := model.handoff_effect) > 0.05:
            saving -= tokens * math.exp(model.typical(point)) * math.expm1(blind)
        return saving < 0

    def _guess(self, quote: Quote, quotes: list[Quote], point: f.Point) -> None:
        """An untried profile is like the best tried one, unless that one looks collapsed."""
        measured = [r.decode for r in self._knowledge.records.values() if r.decode.samples]
        if measured:
            known = [other.log_pace for other in quotes if other.known]
            pace = min(known or [model.typical(point) for model in measured])
            if quote.record.profile.baseline:
                easy = point._replace(depth=1.0, follow_up=False)
                quickest = min(model.typical(easy) for model in measured)
                pace = guess_baseline(min(pace, quickest + MOST_GAIN))
                if (prefill := self._knowledge.prefill).measured:
                    reading = prefill.seconds(quote.option.profile, 2048, 0) / 2048
                    pace = min(pace, math.log(READ_OVER_DECODE * reading))
            quote.log_pace = pace
        quote.pace = math.exp(quote.log_pace + quote.variance / 2)

    def _time(self, quote: Quote, prompt: tuple[int, int, float], tokens: float, load: int) -> None:
        """`prompt` is its size, the most of it that is cached anywhere, and the rest's seconds."""
        knowledge, option = self._knowledge, quote.option
        (context, held, fresh), name = prompt, option.profile
        decode = tokens * quote.pace
        quote.prefill = fresh * knowledge.prefill.factors[name]
        quote.steady = quote.prefill + decode
        moves = option.movable > option.cached and not quote.reread
        if (cached := option.movable if moves else option.cached) < held:
            quote.prefill = knowledge.prefill.seconds(name, context - cached, cached, load)
            if not quote.record.profile.baseline:
                quote.surcharge = REREAD_SURCHARGE * (quote.prefill + decode - quote.steady)
        if moves:
            quote.prefill += knowledge.handoff_seconds(cached)
        if not option.resident:
            quote.load = knowledge.load_seconds(name)
        slots = option.slots or 1
        if (ahead := option.running + option.waiting - slots) >= 0:
            quote.wait = (ahead + 0.8) / slots * quote.steady
        quote.seconds = quote.wait + quote.load + quote.prefill + decode


def _crowded(point: f.Point, option: Option) -> f.Point:
    """Judge a backend as if the other streams chose it too, as far as it has slots.

    Alone on a second process, a stream takes more than its share of the device, and looks quick
    at the others' expense.
    """
    load = point.load - (option.running >= option.slots)  # then it starts when one has ended
    if load <= 1:
        return point._replace(load=1.0)
    return point._replace(load=load, apart=max(0.0, load - option.slots) / (load - 1))


def _charge_for_crowding(quotes: list[Quote], snapshot: Snapshot) -> None:
    """To skip a backend's queue by running beside it slows all who are in that queue."""
    full = [quote for quote in quotes if quote.wait and quote.option.running]
    if not full:
        return
    busiest = min(full, key=lambda quote: quote.steady)
    taken = -math.expm1(-max(0.0, busiest.record.decode.sharing_effect))  # from a lone stream
    taken *= 2 / (snapshot.running + 1)
    affected = busiest.option.running + snapshot.waiting
    for quote in quotes:
        if quote.option.backend != busiest.option.backend:
            quote.surcharge += quote.steady * taken * affected


def _charge_for_splitting(quotes: list[Quote], turns: float) -> None:
    """Streams on one process share a batch, and on two they take turns on the device.

    So a request that stays away from the best backend, while that has room, slows the others.
    """
    best = min(quotes, key=lambda quote: quote.steady)
    if best.wait or not best.option.resident:
        return
    running = sum({quote.option.backend: quote.option.running for quote in quotes}.values())
    for quote in quotes:
        option = quote.option
        if option.backend != best.option.backend:
            lasting = 1 + (0 if option.handoff else TURNS_SPLIT * turns)
            apart = (running - option.running) / (1 + option.running)
            quote.surcharge += quote.steady * apart * lasting
