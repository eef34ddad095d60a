"""Trials of resident profiles: which are worth their cost, and the budget that pays for them."""

import math
from collections import defaultdict
from dataclasses import dataclass

from draftgate.policy import patience
from draftgate.policy.pricing import Quote, Quotes
from draftgate.policy.speeds.knowledge import Knowledge
from draftgate.policy.types import Option

SHARE = 0.015  # of the time served, that trials may cost
# In typical requests: what may be spent before it is earned, so that a new profile is tried early,
# and what may be saved up, so that a long quiet spell does not end in a burst of trials.
ADVANCE, MOST_SAVED = 5.0, 30.0
HORIZON = 30.0  # requests that are expected to gain from what a trial finds
# A loser may have recovered. After so many requests, another run may cost this share of the time
# served since its last.
RECHECK_AFTER, RECHECK_SHARE = 20, 0.003
# In typical requests: the most that a trial may cost, and what each request without one adds to
# that. A cheaper occasion usually comes soon, so the price starts low and rises slowly.
FIRST_PRICE, PRICE_RISE = 0.5, 1 / 25
URGENT_PRICE = 2.0  # the same for `off` until it is measured, as no drafter can be judged before
FRUITLESS = 0.25  # of its worth that is left after a trial that measured nothing
LEAST_COST = 0.01  # of the request, so that trials which look free still use up the budget
UNTRIED_GAIN = 0.05  # of a request; a probe alone must not rule out a profile that never served
LONGEST_TRIAL = 32  # requests, after which a trial that has not reported is written off
FEW_REQUESTS, TYPICAL_OF = 3, 50  # requests: too few to tell the typical one, and its mean's span
SETTLE = 12  # requests after a start, in which stored speeds are taken at their word


@dataclass(slots=True)
class Trial:
    quote: Quote
    rival: Quote
    cost: float  # expected seconds lost


@dataclass(slots=True)
class _History:
    tick: int = 0  # of its last run
    served: float = 0.0  # seconds served by then
    fruitless: int = 0  # trials in a row that measured nothing
    busy_until: int = 0  # tick; a trial is running


class Explorer:
    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._history: dict[str, _History] = defaultdict(_History)
        self._served = 0.0
        self._requests = 0
        self._typical = 0.0  # seconds a request
        self._balance = 0.0

    def _typical_seconds(self, best: Quote) -> float:
        return self._typical if self._requests > FEW_REQUESTS else max(self._typical, best.steady)

    def choose(self, quotes: Quotes, best: Quote) -> Trial | None:
        tick, typical = self._knowledge.traffic.tick, self._typical_seconds(best)
        funds = self._balance + ADVANCE * typical
        back = self._seconds_to_return(best.option, quotes.context)
        chosen, most = None, 0.0
        for quote in quotes.all:
            history = self._history[quote.option.profile]
            settling = tick < SETTLE and quote.record.served and not history.tick
            if quote is best or not quote.option.resident or settling or tick < history.busy_until:
                continue
            cost = self._cost(quotes, quote, best, back)
            is_urgent = quote.record.profile.baseline and not quote.known
            first_price = URGENT_PRICE if is_urgent else FIRST_PRICE
            price = typical * (first_price + (tick - history.tick) * PRICE_RISE)
            if cost > price or cost > funds:
                continue
            horizon = HORIZON * FRUITLESS**history.fruitless
            value = self._information(quotes, quote, best) * horizon
            value = max(value, self._recheck(history) / (len(quotes.all) - 1))
            if value - cost > most:
                chosen, most = Trial(quote, best, cost), value - cost
        return chosen

    def _seconds_to_return(self, option: Option, context: int) -> float:
        """To bring a conversation's cache up to date on the backend that a trial would leave."""
        cached = option.cached
        reread = self._knowledge.prefill.seconds(option.profile, context - cached, cached)
        return min(reread, self._knowledge.handoff_seconds(context)) if option.handoff else reread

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
        if quotes.situation.rescuable:
            found_out = max(
                patience.REVIEW_SECONDS, 1.2 * patience.allowance(quotes.tokens) * best.pace
            )
            whole = min(whole, start + found_out + back)
        elif not quote.record.served:
            whole += quotes.tokens * best.pace  # it may be broken, and could not be left
        return max(whole, LEAST_COST * best.steady)

    def _information(self, quotes: Quotes, quote: Quote, best: Quote) -> float:
        """Seconds that a later request is expected to gain from knowing this profile better."""
        model = quote.record.decode
        decode = quotes.tokens * quote.pace
        prefill = quote.steady - decode
        decode *= math.exp(-quote.variance / 2)
        total = decode + prefill
        learned = quote.variance**2 / (quote.variance + model.noise)
        spread = math.sqrt(learned) * decode / total + 1e-9
        behind = abs(math.log(total / best.steady)) / spread
        density = math.exp(-behind * behind / 2) / math.sqrt(2 * math.pi)
        gain = spread * (density - behind * math.erfc(behind / math.sqrt(2)) / 2)
        if not quote.record.served:
            gain = max(gain, UNTRIED_GAIN)
        return best.steady * gain

    def _recheck(self, history: _History) -> float:
        due = self._knowledge.traffic.tick - history.tick >= RECHECK_AFTER
        return RECHECK_SHARE * (self._served - history.served) if due else 0.0

    def begin(self, trial: Trial) -> None:
        self._balance -= trial.cost
        history = self._history[trial.quote.option.profile]
        history.busy_until = self._knowledge.traffic.tick + LONGEST_TRIAL

    def ran(self, profile: str, seconds: float, finished: bool) -> None:
        self._served += seconds
        if finished:
            self._requests += 1
            self._typical += (seconds - self._typical) / min(self._requests, TYPICAL_OF)
        self._balance = min(self._balance + SHARE * seconds, MOST_SAVED * self._typical)
        history = self._history[profile]
        history.tick, history.served = self._knowledge.traffic.tick, self._served

    def end(self, trial: Trial, seconds: float, generated: int, measured: bool) -> None:
        """Settle the budget by what the trial turned out to cost."""
        lost = max(trial.cost / 2, seconds - trial.rival.prefill - generated * trial.rival.pace)
        history = self._history[trial.quote.option.profile]
        history.busy_until = 0
        history.fruitless = 0 if measured else min(history.fruitless + 1, 10)
        # One bad surprise must not stop the other profiles from ever being tried.
        most = max(trial.cost, 2 * self._typical_seconds(trial.rival))
        self._balance += trial.cost - min(lost, most)
