from contextlib import asynccontextmanager

from hypothesis import given
from hypothesis import strategies as st

from draftgate.engine.client.draft_counters import (
    ASKED_AGAIN,
    DraftCounters,
    read_counters,
    share_of,
)
from draftgate.engine.client.upstream import UpstreamError

COUNTS = st.integers(0, 10**12)


def page(*engines):
    lines = ["# HELP vllm:spec_decode_num_draft_tokens_total 7"]
    for number, (drafted, accepted) in enumerate(engines):
        labels = f'{{engine="{number}",model_name="a}} 5"}}'
        lines += [
            f"vllm:spec_decode_num_draft_tokens_total{labels} {drafted:.12e}",
            f"vllm:spec_decode_num_accepted_tokens_total{labels} {accepted:.1f}",
            f"vllm:spec_decode_num_accepted_tokens_per_pos_total{labels} 9.0",
        ]
    return "\n".join(lines).encode()


@given(st.lists(st.tuples(COUNTS, COUNTS), min_size=1, max_size=3))
def test_engines_add_up(engines):
    assert read_counters(page(*engines)) == tuple(map(sum, zip(*engines, strict=True)))


@given(st.binary(max_size=20), st.integers(0, 300))
def test_a_damaged_page_gives_counts_or_nothing(noise, at):
    sound = page((40, 30))
    assert min(read_counters(sound[:at] + noise + sound[at:]) or [0]) >= 0


class Metrics:
    content, reads = None, 0

    @asynccontextmanager
    async def open(self, *_):
        yield self

    async def read(self):
        self.reads += 1
        if self.content is None:
            raise UpstreamError("it is silent")
        return self.content


def test_an_answer_gets_the_ratio_of_what_was_counted_meanwhile():
    assert share_of((1000, 100), (1040, 130), generated=50) == (40, 30)
    assert share_of((8, 4), (408, 204), generated=50) == (100, 50)
    assert share_of((1000, 100), (8, 4), generated=50) == (0, 0)  # a restart


async def test_silent_counters_are_seldom_asked_until_they_answer():
    counters = DraftCounters(metrics := Metrics())
    for _ in range(ASKED_AGAIN):
        assert await counters.read() is None
    assert metrics.reads == 3
    metrics.content = page((10, 5))
    assert [await counters.read(), await counters.read()] == [(10, 5)] * 2
