"""A short tour: each profile on each kind of work, the gateway's own choices, and the verdict."""

import asyncio
from dataclasses import dataclass
from typing import Any

import httpx
from rich.console import Console

from draftgate.config.schema import OFF
from draftgate.demo.settings import MODEL_NAME

_ORDERS = """\
def order_total(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    if total > 100:
        total = total * 0.9
    return round(total * (1 + tax_rate), 2)
"""
_WORDS = """\
def count_words(lines, minimum_length):
    counts = {}
    for line in lines:
        for word in line.lower().split():
            if len(word) >= minimum_length:
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda pair: -pair[1])
"""
_ROW = "  {:<7}{:<14}{:<10}{:>7}{:>9}{:>8}{:>8}{:>10}"
_HEADINGS = ("work", "ran on", "why", "tokens", "seconds", "tok/s", "vs off", "accepted")
_REASONS = {
    "best": "predicted to finish soonest",
    "explore": "a trial of a profile that the gateway is unsure about",
    "failover": "the first choice failed",
}
_LOG_TRIES = 20

Record = dict[str, Any]  # an entry of /draftgate/requests


@dataclass(frozen=True)
class Work:
    kind: str
    prompt: str
    max_tokens: int


def _edit(code: str, name: str) -> Work:
    ask = f"Repeat this code with the function renamed to {name}. Reply with the code only."
    return Work("edit", f"{ask}\n\n```python\n{code}```", 80)


def _story(subject: str) -> Work:
    return Work("story", f"Tell a story about {subject}.", 40)


MEASURED = (_edit(_ORDERS, "invoice_total"), _story("a lighthouse keeper"))
# Other prompts, so that no cache or n-gram table has seen them.
ROUTED = (_edit(_WORDS, "word_frequencies"), _story("a fox who opens a bakery"))


class _Refused(Exception):
    """One request of the tour failed. The others may still work."""


class Tour:
    def __init__(self, client: httpx.AsyncClient, profiles: list[str], console: Console) -> None:
        self._client = client
        self._profiles = sorted(profiles, key=lambda name: name != OFF)
        self._console = console
        self._off_speeds: dict[str, float] = {}

    async def run(self) -> None:
        self._heading("1. Each profile in turn, pinned by a header. The gateway learns from these.")
        for work in MEASURED:
            for profile in self._profiles:
                await self._show(work, profile)
        self._heading("2. New prompts, with the choice left to the gateway.")
        records = [await self._show(work, None) for work in ROUTED]
        self._print("")
        for work, record in zip(ROUTED, records, strict=True):
            if record:
                self._print(f"  {work.kind}: {_explain(record)}")
        status = (await self._client.get("/draftgate/status")).raise_for_status().json()
        self._print(
            f"\n3. Against your command: {status['models'][MODEL_NAME]['gain']['verdict']}", "bold"
        )

    async def _show(self, work: Work, pin: str | None) -> Record | None:
        try:
            with self._console.status(f"{work.kind} on {pin}" if pin else work.kind):
                record = await self._send(work, pin)
        except (_Refused, httpx.HTTPError) as error:
            self._print(f"  {work.kind:<7}{pin or '':<14}failed: {error or 'no answer'}", "red")
            return None
        speed, acceptance = record["tokens_per_second"], record["acceptance"]
        if pin == OFF and speed:
            self._off_speeds[work.kind] = speed
        # Only the same prompt gives a fair ratio.
        baseline = self._off_speeds.get(work.kind) if pin else None
        cells = (
            work.kind,
            ">".join(attempt["profile"] for attempt in record["attempts"]),
            record["reason"],
            record["generated_tokens"],
            f"{record['seconds']:.1f}",
            f"{speed:.1f}" if speed else "-",
            f"{speed / baseline:.2f}x" if speed and baseline else "-",
            "-" if acceptance is None else f"{acceptance:.0%}",
        )
        self._print(_ROW.format(*cells))
        return record

    async def _send(self, work: Work, pin: str | None) -> Record:
        body = {
            "model": MODEL_NAME,
            "messages": [{"role": "user", "content": work.prompt}],
            "max_tokens": work.max_tokens,
            "temperature": 0,
            # Or the first profile's cache would be handed to the next, whose drafter starts blind.
            "cache_prompt": pin is None,
        }
        headers = {"X-Draftgate-Profile": pin} if pin else {}
        reply = await self._client.post("/v1/chat/completions", json=body, headers=headers)
        if reply.is_error:
            raise _Refused(_error_message(reply))
        # The gateway logs a request just after it has answered it.
        for _ in range(_LOG_TRIES):
            log = (await self._client.get("/draftgate/requests")).raise_for_status()
            records: list[Record] = log.json()["requests"]
            for record in records:
                if record["id"] == reply.headers["X-Request-Id"]:
                    return record
            await asyncio.sleep(0.05)
        raise _Refused("the request is not in the gateway's log")

    def _heading(self, text: str) -> None:
        self._print(f"\n{text}", "bold")
        self._print(_ROW.format(*_HEADINGS), "dim")

    def _print(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, markup=False, highlight=False, soft_wrap=True)


def _explain(record: Record) -> str:
    parts = [f"{record['profile']}, {_REASONS.get(record['reason'], record['reason'])}"]
    predicted = sorted(record["predicted"].items(), key=lambda pair: pair[1])
    if predicted:
        times = (
            f"{name} {seconds:.1f} s" + " with its load" * (name in record["not_loaded"])
            for name, seconds in predicted
        )
        parts.append(f"({', '.join(times)})")
    moves = [f"; moved to {a['profile']} midway ({a['cause']})" for a in record["attempts"][1:]]
    return " ".join(parts) + "".join(moves)


def _error_message(reply: httpx.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"status {reply.status_code}"
