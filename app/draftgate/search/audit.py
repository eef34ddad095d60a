"""The verdict's sums: what the requests took, and what the user's command would have taken.

A request that ran on the command counts at once. Any other is pending until a random sample of
such requests has been replayed on both the command and the config that served them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from draftgate.search.candidates import Candidate
from draftgate.search.requests import FEWEST, Request, round_size
from draftgate.search.served import Served
from draftgate.search.statistics import RUN_NOISE, Z95, Sample, by_conversation, jackknife
from draftgate.state.search import Comparison, GainState

KEPT = 64  # pending requests whose bodies stay in memory
BIAS = 0.01  # share by which replays may differ from live runs, however many there are
WAIT_ERROR = 0.1  # share of the waits; a re-read's is worked out from the tokens that were lost

Key = tuple[Candidate | None, int | None]  # what served them, and their conversation if deep


@dataclass(slots=True)
class Batch:
    """Pending requests that one round of replays will stand for."""

    requests: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    on_command: float = 0.0  # seconds of answers that began on the command and were moved
    kept: dict[Request, float] = field(default_factory=dict)  # each with its random rank

    def add(self, other: "Batch") -> None:
        self.requests += other.requests
        self.prefill_seconds += other.prefill_seconds
        self.decode_seconds += other.decode_seconds
        self.on_command += other.on_command
        self.kept |= other.kept

    def sample(self) -> list[Request]:
        ranked = sorted(self.kept, key=self.kept.__getitem__)
        return ranked[: round_size(ranked)]


class Audit:
    def __init__(self, totals: GainState | None = None) -> None:
        self.totals = totals or GainState()
        self._at_start = self.totals.model_copy()
        self._batches: dict[Key, Batch] = {}
        self._random = Random(0)
        self._highest_rank = 1.0  # a request with a higher rank is not kept

    @property
    def pending(self) -> int:
        return sum([batch.requests for batch in self._batches.values()])

    def add_wait(self, seconds: float, *, by_idle_work: bool) -> None:
        """A request has waited because of the gateway. That counts at once."""
        self.totals.waited += seconds
        self.totals.idle_waits += seconds * by_idle_work

    def add(self, served: Served, *, by_idle_work: bool) -> None:
        totals, request = self.totals, served.request
        seconds = request.prefill_seconds + request.decode_seconds + served.on_command
        self.add_wait(served.waited, by_idle_work=by_idle_work)
        totals.busy += seconds
        totals.held_up += by_idle_work
        if served.is_command:
            totals.requests += 1
            totals.served += seconds
            totals.reference += seconds
        else:
            self._add_pending(served.on, request, served.on_command)

    def _add_pending(self, on: Candidate | None, request: Request, on_command: float) -> None:
        added = Batch(1, request.prefill_seconds, request.decode_seconds, on_command)
        # Keeping the lowest ranks gives every pending request the same chance.
        if on and request.is_replayable and (rank := self._random.random()) < self._highest_rank:
            added.kept[request] = rank
        # A deep conversation is audited on its own, so that a round has only one to read.
        key = on, request.conversation if request.is_deep else None
        self._batches.setdefault(key, Batch()).add(added)
        if sum([len(batch.kept) for batch in self._batches.values()]) > KEPT:
            ranks = ((b.kept[r], r) for b in self._batches.values() for r in b.kept)
            self._highest_rank, last = max(ranks, key=lambda pair: pair[0])
            self.forget(last)
        if len(self._batches) > 2 * KEPT:
            self._merge_small_batches()

    def forget(self, request: Request) -> None:
        for batch in self._batches.values():
            batch.kept.pop(request, None)

    def due(self) -> list[Key]:
        """The batches that have requests to replay, the largest first."""
        self._merge_small_batches()
        ready = [key for key, batch in self._batches.items() if batch.kept]
        return sorted(ready, key=lambda key: -self._batches[key].decode_seconds)

    def sample(self, key: Key) -> list[Request]:
        return self._batches[key].sample()

    def settle(self, key: Key, comparison: Comparison) -> None:
        """Enter a batch in the verdict, by the ratios that its sample has shown."""
        batch, totals, own = self._batches.pop(key), self.totals, comparison.own
        pairs = Sample.of(comparison).pairs(0)
        decode = batch.decode_seconds * sum([p.other for p in pairs]) / sum([p.own for p in pairs])
        reading = comparison.command.read_pace / own.read_pace if own.read_pace else 1.0
        reference = decode + batch.prefill_seconds * reading
        variance = max(jackknife(pairs), jackknife(by_conversation(pairs)))
        # A few pairs often agree by chance, so their scatter is widened, as Student's t does.
        variance = (variance * (len(pairs) + 2) + RUN_NOISE**2) / len(pairs)
        totals.variance += decode**2 * variance + (reference * comparison.drift / 2) ** 2
        totals.served += batch.prefill_seconds + batch.decode_seconds + batch.on_command
        totals.reference += reference + batch.on_command
        totals.elsewhere += reference
        totals.requests += batch.requests
        totals.audited += len(pairs)
        totals.estimated += batch.requests - len(pairs)
        self._keep_all_again_if_empty()

    def give_up(self, cannot_run: Callable[[Candidate], bool]) -> None:
        """Let go of the requests of configs that cannot be replayed on. They stay pending."""
        for (on, _), batch in self._batches.items():
            if on and cannot_run(on):
                batch.kept.clear()
        self._keep_all_again_if_empty()

    def _keep_all_again_if_empty(self) -> None:
        if not any(each.kept for each in self._batches.values()):
            self._highest_rank = 1.0

    def ratio(self) -> tuple[float, float, float] | None:
        """The speed-up over the command, with the ends of its 95% interval."""
        totals = self.totals
        awaits_an_audit = not totals.audited and any(b.kept for b in self._batches.values())
        if awaits_an_audit or not (totals.reference and totals.served):
            return None
        unsure = math.hypot(BIAS * totals.elsewhere, WAIT_ERROR * totals.waited)
        error = math.sqrt(totals.variance + unsure**2) / totals.reference
        ratio, spread = totals.reference / (totals.served + totals.waited), math.exp(Z95 * error)
        return ratio, ratio / spread, ratio * spread

    def since_start(self) -> tuple[float, float]:
        """The seconds served, waits included, and what the command would have taken."""
        now, then = self.totals, self._at_start
        return now.served + now.waited - then.served - then.waited, now.reference - then.reference

    def _merge_small_batches(self) -> None:
        for (on, conversation), batch in list(self._batches.items()):
            if conversation is not None and len(batch.kept) < FEWEST:
                self._batches.setdefault((on, None), Batch()).add(batch)
                del self._batches[on, conversation]
