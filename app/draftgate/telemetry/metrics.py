"""The Prometheus metrics. Label values come from the config or a fixed set, never a client."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from draftgate import __version__
from draftgate.policy.types import SMALLEST_BAND, Observation, Reason, Situation, Turn, band_of
from draftgate.telemetry.requests import REREAD_CAUSES, Reread

UNKNOWN = "none"  # the label of a request that ended before its model or profile was known
OUTCOMES = ("ok", "refused", "cancelled", "error")
# In seconds. A first token can wait minutes for a load or a long prefill.
BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600, 1800)


class Label(NamedTuple):
    """Every counter has the label `model` first, and then some of these."""

    name: str
    values: Collection[object] = ()  # those of `profile` and `backend` are each model's own


PROFILE, BACKEND = Label("profile"), Label("backend")
REASON, OUTCOME = Label("reason", tuple(Reason)), Label("outcome", OUTCOMES)
# Bands up to a million tokens exist from the start; a deeper one appears on first use.
CONTEXT = Label("context", [SMALLEST_BAND << doubling for doubling in range(12)])
TURN = Label("turn", get_args(Turn))
SPECULATION = Label("speculation", ("on", "off"))
SOURCE = Label("source", ("computed", "cached"))
AGAINST = Label("against", ("command", "off"))
REREAD = Label("cause", REREAD_CAUSES)
SWITCH_KIND = Label("kind", ("toggle", "handoff", "reread", "swap"))
SWITCH_CAUSE = Label("cause", ("route", "rescue", "failover"))

# A `_created` twin would double every series and nothing reads it.
disable_created_metrics()  # type: ignore[no-untyped-call]


@dataclass(frozen=True, slots=True)
class Gain:
    """Seconds of the requests that have entered a verdict since the gateway started."""

    served: float = 0.0
    reference: float = 0.0  # on the user's command
    to_off: float | None = 1.0  # the winner's speed-up over `off`; None where the command is `off`


@dataclass(frozen=True, slots=True)
class Gauges:
    """The pool's state at the moment of a scrape. Keys are in the order of the labels."""

    waiting: Mapping[str, int] = field(default_factory=dict)
    in_flight: Mapping[tuple[str, str], int] = field(default_factory=dict)
    up: Mapping[tuple[str, str], bool] = field(default_factory=dict)
    failed: Mapping[tuple[str, str], bool] = field(default_factory=dict)
    degraded: Mapping[tuple[str, str], bool] = field(default_factory=dict)
    memory: Mapping[tuple[str, str, str], int] = field(default_factory=dict)
    budget: Mapping[str, int] = field(default_factory=dict)


class Metrics:
    """One gateway's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._profiles: dict[str, tuple[str, ...]] = {}
        self._labelled: list[tuple[Counter | Histogram, tuple[Label, ...]]] = []
        self._gains: dict[str, Gain] = {}  # as far as they have been counted
        ProcessCollector(registry=self._registry)
        Info("draftgate_build", "The gateway's version.", registry=self._registry).info(
            {"version": __version__}
        )
        counter, histogram = self._counter, self._histogram
        band, cell = (PROFILE, CONTEXT), (PROFILE, CONTEXT, TURN)
        self._requests = counter("requests", "Requests that ended.", PROFILE, REASON, OUTCOME)
        self._attempts = counter(
            "attempts", "Runs on a profile; a move or failover adds one.", PROFILE, SPECULATION
        )
        self._generated = counter("generated_tokens", "Tokens generated.", *cell)
        self._timed = counter(
            "decode_tokens", "Tokens that decode_seconds covers: all but an answer's first.", *cell
        )
        self._decode = counter("decode_seconds", "Time from first token to last.", *cell)
        self._drafted = counter("draft_tokens", "Tokens drafted.", *cell)
        self._accepted = counter("draft_accepted_tokens", "Drafted tokens that were kept.", *cell)
        self._compared = counter(
            "compared_decode_seconds",
            "Decode time for which off's speed could be estimated.",
            *band,
        )
        self._baseline = counter(
            "baseline_decode_seconds", "Estimate of compared_decode_seconds on off.", *band
        )
        self._served = counter("served_seconds", "Time of the requests in the gain.")
        self._reference = counter("reference_seconds", "Their time on another config.", AGAINST)
        self._prompt = counter("prompt_tokens", "Prompt tokens read.", PROFILE, SOURCE)
        self._prefill = counter("prefill_seconds", "Time spent computing prompts.", PROFILE)
        self._rereads = counter("rereads", "Large reads of a prompt that no cache held.", REREAD)
        self._reread_tokens = counter("reread_tokens", "Tokens of those reads.", REREAD)
        self._reread_seconds = counter("reread_seconds", "Time spent on those reads.", REREAD)
        self._restarts = counter("backend_restarts", "Restarts after a fault.", BACKEND)
        self._switches = counter("switches", "Changes of profile.", SWITCH_KIND, SWITCH_CAUSE)
        self._first_token = histogram("time_to_first_token_seconds", "Arrival to first token.")
        self._duration = histogram("request_duration_seconds", "Arrival to the end of the reply.")
        for outcome in OUTCOMES:
            self._requests.labels(UNKNOWN, UNKNOWN, UNKNOWN, outcome)

    def declare(self, model: str, profiles: Sequence[str], backends: Sequence[str]) -> None:
        """Start a model's series at zero, so that `rate` and `increase` see their first event."""
        self._profiles[model] = tuple(profiles)
        own = {"profile": profiles, "backend": backends}
        for metric, labels in self._labelled:
            for values in product(*(own.get(label.name, label.values) for label in labels)):
                metric.labels(model, *values)
        for outcome in OUTCOMES:
            self._requests.labels(model, UNKNOWN, UNKNOWN, outcome)

    def request_ended(
        self,
        model: str,
        profile: str,
        reason: str,
        outcome: str,
        seconds: float,
        first_token_seconds: float | None,
    ) -> None:
        self._requests.labels(model, profile, reason, outcome).inc()
        if profile == UNKNOWN and reason == UNKNOWN:
            return  # never routed: its instant refusal would flatter the latencies
        self._duration.labels(model, profile).observe(seconds)
        if first_token_seconds is not None:
            self._first_token.labels(model, profile).observe(first_token_seconds)

    def attempt_ended(
        self,
        model: str,
        profile: str,
        situation: Situation,
        seen: Observation,
        baseline_speed: float | None,
        speculating: bool,
    ) -> None:
        self._attempts.labels(model, profile, "on" if speculating else "off").inc()
        _add(self._prompt, (model, profile, "computed"), seen.prompt_tokens)
        _add(self._prompt, (model, profile, "cached"), seen.cached_tokens)
        _add(self._prefill, (model, profile), seen.prefill_seconds)
        # The backend's count is exact; the situation's is an estimate made before it ran.
        context = seen.prompt_tokens + seen.cached_tokens if seen.generated else 0
        band = (model, profile, str(band_of(context or situation.context)))
        cell = (*band, situation.turn_kind)
        _add(self._generated, cell, seen.generated)
        _add(self._drafted, cell, seen.drafted)
        _add(self._accepted, cell, seen.accepted)
        speed = seen.tokens_per_second
        if speed is None or not 0 < speed < float("inf"):
            return
        _add(self._timed, cell, seen.generated - 1)
        _add(self._decode, cell, seen.decode_seconds)
        # Off is its own baseline: an error in its estimate must not show as a speed-up.
        baseline = baseline_speed if speculating else speed
        if baseline and seen.teaches:
            _add(self._compared, band, seen.decode_seconds)
            _add(self._baseline, band, (seen.generated - 1) / baseline)

    def compared(self, model: str, gain: Gain) -> None:
        before, self._gains[model] = self._gains.get(model, Gain()), gain
        if gain.served < before.served:  # the command has changed, and a new verdict has begun
            before = Gain()
        served, reference = gain.served - before.served, gain.reference - before.reference
        _add(self._served, (model,), served)
        _add(self._reference, (model, "command"), reference)
        _add(self._reference, (model, "off"), served * gain.to_off if gain.to_off else reference)

    def reread(self, model: str, reread: Reread) -> None:
        labels = (model, reread.cause)
        _add(self._rereads, labels, 1)
        _add(self._reread_tokens, labels, reread.tokens)
        _add(self._reread_seconds, labels, reread.seconds)

    def switched(self, model: str, kind: str, cause: str) -> None:
        self._switches.labels(model, kind, cause).inc()

    def restarted(self, model: str, backend: str) -> None:
        self._restarts.labels(model, backend).inc()

    def render(self, gauges: Gauges) -> bytes:
        """The text that /metrics serves. Safe to call from another thread."""
        pool = _PoolCollector(gauges, dict(self._profiles))
        return generate_latest(self._registry) + generate_latest(pool)

    def _counter(self, name: str, meaning: str, *labels: Label) -> Counter:
        names = ["model", *(label.name for label in labels)]
        counter = Counter(f"draftgate_{name}", meaning, names, registry=self._registry)
        self._labelled.append((counter, labels))
        return counter

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name, names = f"draftgate_{name}", ["model", PROFILE.name]
        histogram = Histogram(name, meaning, names, buckets=BUCKETS, registry=self._registry)
        self._labelled.append((histogram, (PROFILE,)))
        return histogram


def _add(counter: Counter, labels: tuple[str, ...], amount: float) -> None:
    # Amounts come from a backend: a negative one would raise, and a NaN would stay for good.
    if 0 < amount < float("inf"):
        counter.labels(*labels).inc(amount)


@dataclass(frozen=True)
class _PoolCollector(Collector):
    gauges: Gauges
    profiles: Mapping[str, Sequence[str]]

    def collect(self) -> Iterable[GaugeMetricFamily]:
        now = self.gauges
        idle = {(model, name): 0 for model, names in self.profiles.items() for name in names}
        running = idle | dict(now.in_flight)
        waiting = dict.fromkeys(self.profiles, 0) | dict(now.waiting)
        profile, backend = ("model", "profile"), ("model", "backend")
        yield _gauge("requests_waiting", "Requests in the queue.", waiting, "model")
        yield _gauge("requests_in_flight", "Requests running on a backend.", running, *profile)
        yield _gauge("backend_up", "1 when loaded and ready.", now.up, *backend)
        yield _gauge(
            "backend_failed", "1 when down by a fault, not by choice.", now.failed, *backend
        )
        yield _gauge(
            "backend_degraded", "1 when it lacks a device or memory.", now.degraded, *backend
        )
        yield _gauge("backend_memory_bytes", "Memory in use.", now.memory, *backend, "device")
        yield _gauge("memory_budget_bytes", "What backends may use.", now.budget, "device")


def _gauge(name: str, meaning: str, values: Mapping[Any, int], *labels: str) -> GaugeMetricFamily:
    """A key of `values` is one label's value, or a tuple for several."""
    family = GaugeMetricFamily(f"draftgate_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key if len(labels) > 1 else [key], float(value))
    return family
