"""Where a request first differs from the one before it, and how. Only hashes are compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from draftgate.telemetry.requests import Change, Where


class Item(NamedTuple):
    place: int  # in the request's own list
    role: str
    text: int
    thought: int  # 0 where it has none
    asks: bool  # it is the user's, and more than tool results


@dataclass(frozen=True, slots=True)
class Outline:
    tools: list[int]
    head: int  # the tools and the system prompt
    items: list[Item]
    user_agent: str

    def rewrites(self, before: "Outline") -> bool:
        """Whether it has most of a history's messages, wherever they stand."""
        texts = {item.text for item in before.items}
        return len(texts) > 3 and 2 * len(texts & {item.text for item in self.items}) > len(texts)


class Difference(NamedTuple):
    where: Where
    # Who left out or altered that message's reasoning, where nothing else of it differs.
    reasoning: Literal["client", "template"] | None = None


def first_difference(before: Outline, now: Outline, *, kept_prompt: bool) -> Difference | None:
    """`kept_prompt` says that the server still had the whole prompt of `before`."""
    if before.tools != now.tools:
        return Difference(Where("tools", change=_change(before.tools, now.tools)))
    if before.head != now.head:
        return Difference(Where("system"))
    for at, old in enumerate(before.items):
        if at == len(now.items) or old.text != now.items[at].text:
            texts = ([item.text for item in each.items] for each in (before, now))
            return Difference(Where("message", old.place, old.role, _change(*texts)))
        if old.thought != now.items[at].thought:
            return Difference(Where("message", old.place, old.role), "client")
    added = now.items[len(before.items) :]
    if kept_prompt:
        # What came back is not the answer as it was written.
        reply = next((item for item in added[:1] if item.role == "assistant"), None)
        return Difference(Where("message", reply.place, reply.role)) if reply else None
    if any(item.asks for item in added):
        # Many templates keep only the reasoning that follows the user's last message.
        asked = max((at for at, item in enumerate(before.items) if item.asks), default=0)
        if thinker := next((item for item in before.items[asked:] if item.thought), None):
            return Difference(Where("message", thinker.place, thinker.role), "template")
    return None


def _change(before: Sequence[int], now: Sequence[int]) -> Change:
    """What became of the first of `before` that is not in its place. An insertion changes it."""
    same = (at for at, (old, new) in enumerate(zip(before, now, strict=False)) if old != new)
    at = next(same, min(len(before), len(now)))
    before, now = before[at:], now[at:]
    if not (before and now):
        return "removed" if before else "changed"
    is_replaced_in_place = len(before) > 1 and before[1:2] == now[1:2]
    was_later = now[0] in before
    if before[0] in now and was_later:
        return "reordered"
    if before[0] in now or (is_replaced_in_place and len(now) >= len(before)):
        return "changed"
    # A summary stands in for many messages.
    return (
        "removed" if was_later or (len(now) < len(before) and before[1] not in now) else "changed"
    )
