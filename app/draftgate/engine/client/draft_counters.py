"""Acceptance on vLLM, whose replies do not give it: counters in /metrics, for the whole server."""

import asyncio
import re
from contextlib import suppress

from draftgate.engine.client.upstream import Upstream, UpstreamError

TIMEOUT = 0.5  # the end of an answer waits for this
MOST_FAILURES = 3  # in a row, after which it is asked only once in ASKED_AGAIN times
ASKED_AGAIN = 50

Counts = tuple[int, int]  # tokens drafted, and accepted

_SAMPLE = re.compile(
    rb"^vllm:spec_decode_num_(draft|accepted)_tokens_total(?:\{[^\n]*\})? "
    rb"(\d{1,18}(?:\.\d+)?(?:e\+?\d\d?)?)(?!\S)",
    re.MULTILINE,
)


def read_counters(page: bytes) -> Counts | None:
    """The sums over all of vLLM's engines. None where it does not speculate."""
    samples = [(kind, int(float(value))) for kind, value in _SAMPLE.findall(page)]
    drafted = sum(value for kind, value in samples if kind == b"draft")
    return (drafted, sum(value for _, value in samples) - drafted) if samples else None


def share_of(before: Counts | None, after: Counts | None, generated: int) -> Counts:
    """What was counted between two readings, for an answer of this length."""
    if not (before and after):
        return 0, 0
    drafted, accepted = after[0] - before[0], after[1] - before[1]
    if not 0 <= accepted <= drafted:
        return 0, 0  # it has restarted
    # Answers that ran beside it are counted too, so keep the ratio and scale the amounts down.
    share = min(1.0, generated / accepted) if accepted else 1.0
    return round(drafted * share), round(accepted * share)


class DraftCounters:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._failures = 0

    async def read(self) -> Counts | None:
        counts = None
        if self._failures < MOST_FAILURES or not self._failures % ASKED_AGAIN:
            with suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(TIMEOUT), self._upstream.open("GET", "/metrics") as page:
                    counts = read_counters(await page.read())
        self._failures = 0 if counts else self._failures + 1
        return counts
