import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftgate.policy.types import Observation, Situation
from draftgate.telemetry.metrics import Gauges, Metrics

CELL = {"model", "profile", "context", "turn"}
PROMISED = {
    "requests_total": {"model", "profile", "reason", "outcome"},
    "generated_tokens_total": CELL,
    "decode_seconds_total": CELL,
    "draft_tokens_total": CELL,
    "draft_accepted_tokens_total": CELL,
    "prompt_tokens_total": {"model", "profile", "source"},
    "prefill_seconds_total": {"model", "profile"},
    "requests_in_flight": {"model", "profile"},
    "backend_up": {"model", "backend"},
    "backend_restarts_total": {"model", "backend"},
    "backend_memory_bytes": {"model", "backend", "device"},
    "time_to_first_token_seconds_count": {"model", "profile"},
    "request_duration_seconds_count": {"model", "profile"},
    "switches_total": {"model", "kind", "cause"},
    "requests_waiting": {"model"},
}
STOPPED = Gauges(up={("m", "off"): False}, memory={("m", "off", "host"): 0})


@pytest.fixture
def metrics():
    metrics = Metrics()
    metrics.declare("m", ["draft", "off"], ["draft", "off"])
    return metrics


def samples(metrics, gauges=STOPPED):
    families = text_string_to_metric_families(metrics.render(gauges).decode())
    return [sample for family in families for sample in family.samples]


def total(metrics, name, gauges=STOPPED, **labels):
    found = [
        sample.value
        for sample in samples(metrics, gauges)
        if sample.name == f"draftgate_{name}" and labels.items() <= sample.labels.items()
    ]
    assert found, f"no series {name} {labels}"
    return sum(found)


def attempt(metrics, profile="draft", *, context=100, turn=0, baseline=None, **seen):
    situation = Situation(conversation=1, context=context, turn=turn)
    metrics.attempt_ended("m", profile, situation, Observation(**seen), baseline, profile != "off")


@pytest.mark.parametrize("name", PROMISED)
def test_a_promised_metric_starts_at_zero_with_its_labels(metrics, name):
    series = [sample for sample in samples(metrics) if sample.name == f"draftgate_{name}"]
    assert {(frozenset(s.labels), s.value) for s in series} == {(frozenset(PROMISED[name]), 0)}


def test_events_create_no_series_whose_first_increase_prometheus_would_miss(metrics):
    before = len(samples(metrics))
    attempt(metrics, turn=3, baseline=5, prompt_tokens=200_000, generated=9, decode_seconds=1)
    metrics.request_ended("m", "draft", "explore", "cancelled", 2, 1)
    metrics.request_ended("m", "none", "none", "refused", 0, None)
    metrics.request_ended("none", "none", "none", "refused", 0, None)
    metrics.switched("m", "swap", "rescue")
    metrics.restarted("m", "off")
    assert len(samples(metrics)) == before
    assert total(metrics, "requests_total") == 3


def test_an_attempt_counts_in_the_band_of_the_backends_own_count(metrics):
    counts = {"prompt_tokens": 97, "cached_tokens": 4000, "drafted": 30, "accepted": 12}
    attempt(metrics, context=4000, turn=1, generated=21, decode_seconds=2, **counts)
    cell = {"profile": "draft", "context": "8192", "turn": "follow-up"}
    names = ["generated_tokens", "decode_tokens", "decode_seconds", "draft_tokens"]
    assert [total(metrics, f"{name}_total", **cell) for name in names] == [21, 20, 2, 30]
    assert total(metrics, "draft_accepted_tokens_total", **cell) == 12
    assert total(metrics, "prompt_tokens_total", source="computed") == 97
    assert total(metrics, "prompt_tokens_total", source="cached") == 4000


@pytest.mark.parametrize(
    ("profile", "baseline", "teaches", "seconds_on_off", "seconds_compared"),
    [
        ("draft", 25, True, 4, 2),
        ("off", 25, True, 2, 2),
        ("draft", None, True, 0, 0),
        ("draft", 25, False, 0, 0),
    ],
)
def test_the_speed_up_counts_only_what_can_be_compared(
    metrics, profile, baseline, teaches, seconds_on_off, seconds_compared
):
    attempt(metrics, profile, baseline=baseline, generated=101, decode_seconds=2, teaches=teaches)
    assert total(metrics, "baseline_decode_seconds_total") == seconds_on_off
    assert total(metrics, "compared_decode_seconds_total") == seconds_compared


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf")])
def test_nonsense_from_a_backend_leaves_the_counters_alone(metrics, amount):
    attempt(metrics, generated=5, baseline=10, prefill_seconds=amount, decode_seconds=amount)
    for name in ("prefill_seconds", "decode_seconds", "decode_tokens", "baseline_decode_seconds"):
        assert total(metrics, f"{name}_total") == 0


def test_a_request_that_was_never_routed_is_in_no_latency(metrics):
    metrics.request_ended("m", "none", "none", "refused", 0.001, None)
    metrics.request_ended("m", "off", "best", "cancelled", 3, None)
    metrics.request_ended("m", "off", "best", "ok", 4, 0.5)
    assert total(metrics, "request_duration_seconds_sum") == 7
    assert total(metrics, "time_to_first_token_seconds_count") == 1


def test_declaring_again_as_a_reload_does_keeps_the_counts(metrics):
    metrics.restarted("m", "off")
    metrics.declare("m", ["off"], ["off"])
    assert total(metrics, "backend_restarts_total") == 1


def test_gauges_show_the_moment_of_the_scrape(metrics):
    busy = Gauges(waiting={"m": 4}, in_flight={("m", "off"): 2}, budget={"gpu0": 9})
    assert total(metrics, "requests_waiting", busy) == 4
    assert total(metrics, "requests_in_flight", busy, profile="off") == 2
    assert total(metrics, "memory_budget_bytes", busy, device="gpu0") == 9
    assert total(metrics, "requests_in_flight") == 0


def test_a_name_stays_text_in_a_label(metrics):
    name = 'a"} 1\nback\\slash é'
    metrics.declare(name, ["off"], ["off"])
    assert total(metrics, "requests_waiting", Gauges(waiting={name: 3}), model=name) == 3
    assert total(metrics, "requests_total", model=name) == 0
