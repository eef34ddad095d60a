"""Trials on live requests: which are worth their cost, and the budget that pays for them."""

import math
from dataclasses import dataclass, field

from draftgate.routing import patience
from draftgate.routing.knowledge import Knowledge
from draftgate.routing.pricing import Pricing, Quote, Quotes
from draftgate.routing.swaps import Swaps
from draftgate.routing.traffic import band_index
from draftgate.routing.types import Snapshot

SHARE = 0.015  # of the time served
ADVANCE = 5.0  # in typical requests, as is the next
MOST_SAVED = 30.0
HORIZON = 30.0  # requests that are expected to gain from what a trial finds
SWAP_HORIZON = 120.0  # with one process, what is found decides for all of them
# A loser runs again when that costs this share of the time served since it last ran anywhere,
# or since it last ran in such a situation.
RECHECK_SHARE = 0.003
LOCAL_RECHECK_SHARE = 0.002
RECHECK_AFTER = 20  # requests
SETTLE = 12  # requests after a start, in which stored speeds are taken at their word

Region = tuple[int, bool, bool]


@dataclass(slots=True)
class Trial:
    quote: Quote
    rival: Quote
    cost: float  # expected seconds lost


@dataclass(slots=True)
class _History:
    tick: int = 0  # of its last run
    served: float = 0.0  # seconds served by then
    regions: dict[Region, tuple[int, float]] = field(default_factory=dict)  # the same, in each
    fruitless: int = 0  # trials in a row that measured nothing
    busy_until: int = 0  # tick; a trial is running


def region_of(quotes: Quotes, load: float) -> Region:
    return (band_index(quotes.context) + 1) // 2, quotes.situation.turn > 0, load > 1


class Explorer:
    def __init__(self, knowledge: Knowledge, pricing: Pricing, swaps: Swaps) -> None:
        self._knowledge, self._pricing, self._swaps = knowledge, pricing, swaps
        self._history = {name: _History() for name in knowledge.records}
        self._served = 0.0
        self._served_in: dict[Region, float] = {}
        self._requests = 0
        self._typical = 0.0  # seconds a request
        self._balance = 0.0

    def typical(self, best: Quote) -> float:
        return self._typical if self._requests > 3 else max(self._typical, best.steady)

    def out_of_reach(self, cost: float) -> bool:
        """Whether the budget would take hundreds of requests to pay for this."""
        return self._requests > 3 and cost > (ADVANCE + 200 * SHARE) * self._typical

    def choose(self, quotes: Quotes, best: Quote, snapshot: Snapshot) -> Trial | None:
        tick, typical = self._knowledge.traffic.tick, self.typical(best)
        funds = self._balance + ADVANCE * typical
        region = region_of(quotes, snapshot.running + 1)
        back = self._pricing.fetch_seconds(best.option, quotes.context, best.option.cached)
        chosen, most = None, 0.0
        for quote in quotes.all:
            history = self._history[quote.option.profile]
            settling = tick < SETTLE and quote.record.served and not history.tick
            if quote is best or settling or tick < history.busy_until:
                continue
            cost = self._cost(quotes, quote, best, back)
            # A cheaper occasion usually comes soon, so the price accepted rises slowly. But until
            # speculation off has been measured, no drafter can be judged.
            urgent = quote.record.profile.baseline and not quote.known
            price = typical * ((2.0 if urgent else 0.5) + (tick - history.tick) / 25)
            if cost > price or cost + quote.load > funds:
                continue
            horizon = (SWAP_HORIZON if quote.load else HORIZON) * 0.25**history.fruitless
            value = self._information(quotes, quote, best) * horizon
            value = max(value, self._recheck(history, region) / (len(quotes.all) - 1))
            if not quote.option.resident and value > cost + quote.load:
                cost += self._swaps.trial_cost(quote, best, snapshot)
            elif not quote.option.resident:
                continue
            if value - cost > most and cost <= funds:
                chosen, most = Trial(quote, best, cost), value - cost
        return chosen

    def _cost(self, quotes: Quotes, quote: Quote, best: Quote, back: float) -> float:
        """Expected seconds lost, given that a trial that goes badly is cut short."""
        later = max(0.0, quote.future - best.future)
        start = quote.wait + quote.prefill + quote.surcharge
        start -= best.wait + best.prefill + best.surcharge
        decode = quotes.tokens * (quote.pace - best.pace)
        if quote.option.backend == best.option.backend:
            back = 0.0
        elif not (quote.known and best.option.handoff):
            later = max(later, quotes.prospect.goes_on * back)
        whole = start + decode + later
        if not quote.option.resident:
            return max(0.0, whole)
        if self._stalls(quote, best):
            unread = quotes.context - quote.option.cached
            first_batch = min(quote.option.batch or unread, unread)
            usual = self._knowledge.prefill.seconds(best.option.profile, first_batch, 0)
            whole = min(whole, patience.for_prefill(usual, True) + 1.5 * best.prefill + back)
        if quotes.situation.rescuable:
            found_out = max(
                patience.REVIEW_SECONDS, 1.2 * patience.allowance(quotes.tokens) * best.pace
            )
            whole = min(whole, start + found_out + back)
        elif not quote.record.served:
            whole += quotes.tokens * best.pace  # it may be broken, and could not be left
        return max(whole, 0.01 * best.steady)

    def _stalls(self, quote: Quote, best: Quote) -> bool:
        """Whether it reads prompts so slowly that a trial would end before its first token."""
        factors = self._knowledge.prefill.factors
        own, usual = factors[quote.option.profile], factors[best.option.profile]
        return own > patience.PREFILL_PATIENCE * usual

    def _information(self, quotes: Quotes, quote: Quote, best: Quote) -> float:
        """Seconds that a later request is expected to gain from knowing this profile better."""
        model = quote.record.decode
        decode = quotes.tokens * quote.pace
        prefill = quote.steady - decode
        decode *= math.exp(-quote.variance / 2)
        total = decode + prefill
        learned = quote.variance**2 / (quote.variance + model.noise)
        unsure = self._knowledge.prefill.variance(quote.option.profile, best.option.profile)
        spread = math.sqrt(learned * decode**2 + unsure * prefill**2) / total + 1e-9
        behind = abs(math.log(total / best.steady)) / spread
        density = math.exp(-behind * behind / 2) / math.sqrt(2 * math.pi)
        gain = spread * (density - behind * math.erfc(behind / math.sqrt(2)) / 2)
        if not quote.record.served and not self._stalls(quote, best):
            gain = max(gain, 0.05)
        return best.steady * gain

    def _recheck(self, history: _History, region: Region) -> float:
        tick = self._knowledge.traffic.tick
        last, served_then = history.regions.get(region, (0, 0.0))
        value = 0.0
        if tick - history.tick >= RECHECK_AFTER:
            value = RECHECK_SHARE * (self._served - history.served)
        if tick - last >= RECHECK_AFTER:
            since = self._served_in.get(region, 0.0) - served_then
            value = max(value, LOCAL_RECHECK_SHARE * since)
        return value

    def begin(self, trial: Trial) -> None:
        self._balance -= trial.cost
        history = self._history[trial.quote.option.profile]
        history.busy_until = self._knowledge.traffic.tick + 32

    def ran(self, profile: str, region: Region, seconds: float, finished: bool) -> None:
        self._served += seconds
        self._served_in[region] = self._served_in.get(region, 0.0) + seconds
        if finished:
            self._requests += 1
            self._typical += (seconds - self._typical) / min(self._requests, 50)
        self._balance = min(self._balance + SHARE * seconds, MOST_SAVED * self._typical)
        history = self._history[profile]
        history.tick, history.served = self._knowledge.traffic.tick, self._served
        history.regions[region] = history.tick, self._served_in[region]

    def end(self, trial: Trial, seconds: float, generated: int, measured: bool) -> None:
        """Settle the budget by what the trial turned out to cost."""
        lost = max(trial.cost / 2, seconds - trial.rival.prefill - generated * trial.rival.pace)
        history = self._history[trial.quote.option.profile]
        history.busy_until = 0
        history.fruitless = 0 if measured else min(history.fruitless + 1, 10)
        if trial.quote.option.resident:
            # One bad surprise must not stop the other profiles from ever being tried.
            most = max(trial.cost, 2 * self.typical(trial.rival))
            self._balance += trial.cost - min(lost, most)
