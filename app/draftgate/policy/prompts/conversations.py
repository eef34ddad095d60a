"""Recognise a conversation by its message prefix, and count its context without a tokenizer.

Only hashes and counts are kept, never text.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count

from draftgate.policy.prompts.prompt import Prompt

REMEMBERED = 10_000  # threads; this bounds the memory
# Clients rewrite their newest few messages, so a match may end at any of these.
RECENT_MARKS = 6  # messages
TEMPLATE_CHARS = 16  # what a chat template adds to a message
IMAGE_CHARS = 2000  # as much text as takes the tokens of a usual image
FIRST_GUESS_CHARS_PER_TOKEN = 3.6  # between prose and code; the server's counts correct it
CALIBRATION_TOKENS = 6000  # counted by the server, after which that guess has little weight left

_serial = count(1)


@dataclass(slots=True)
class _Thread:
    """One line of history. A side call or a rewrite forks a thread and leaves it whole."""

    key: int
    conversation: int
    hint: int | None
    chars: int = 0
    tokens: int = 0  # of its latest prompt
    answer: int = 0
    marks: tuple[int, ...] = ()


@dataclass(slots=True)
class Match:
    """Where a prompt stands among those seen before."""

    conversation: int
    thread: int  # names this prompt's cache
    parent: int | None  # the thread whose cache begins like this prompt
    shared: int  # tokens in common with that cache
    context: int
    head: int  # names the system prompt, whose cache unrelated conversations share
    head_tokens: int
    chars: int
    marks: tuple[int, ...]
    hint: int | None


class Conversations:
    def __init__(self, capacity: int = REMEMBERED) -> None:
        self._capacity = capacity
        self._threads: OrderedDict[int, _Thread] = OrderedDict()
        self._by_mark: dict[int, _Thread] = {}
        self._chars_per_token = FIRST_GUESS_CHARS_PER_TOKEN
        self._counted = 0

    def __len__(self) -> int:
        return len(self._threads)

    @property
    def is_calibrated(self) -> bool:
        """Whether enough text has been counted exactly for an estimate to be trusted."""
        return self._counted >= CALIBRATION_TOKENS

    def recognise(self, prompt: Prompt, session: str | None = None) -> Match:
        head = hash(("head", prompt.head))
        hint = hash(("session", session)) if session else None
        # The loose chain leaves the head out, to follow a client that varies its system prompt.
        loose: list[int] = []
        sizes: list[int] = []
        link, chars = 0, _size(prompt.head) + TEMPLATE_CHARS
        for message in prompt.messages:
            link = hash((link, message))
            chars += _size(message.text) + TEMPLATE_CHARS
            loose.append(link)
            sizes.append(chars)
        chars += prompt.images * IMAGE_CHARS

        match = Match(
            conversation=0,
            thread=next(_serial),
            parent=None,
            shared=0,
            context=self._tokens(chars),
            head=head,
            head_tokens=self._tokens(_size(prompt.head)),
            chars=chars,
            marks=_marks(loose, head),
            hint=hint,
        )
        for depth in reversed(range(len(loose))):
            if known := self._by_mark.get(loose[depth] ^ head):
                self._extend(match, known, prompt, sizes, depth, loose[depth] ^ head)
                break
        if not match.conversation and prompt.turn:
            keys = [*reversed(loose), hint] if hint else reversed(loose)
            known = next((self._by_mark[key] for key in keys if key in self._by_mark), None)
            if known and _same_session(known, hint):
                match.conversation = known.conversation
        match.conversation = match.conversation or match.thread
        return match

    def record(self, match: Match, prompt_tokens: int | None, answer_tokens: int) -> None:
        """Remember a prompt that a backend has read, with its exact size where that is known."""
        thread = self._threads.pop(match.thread, None)
        if thread:
            self._unindex(thread)
        # The turn before stays findable, in case this was a side call built on it.
        before = thread.marks[:1] if thread else ()
        thread = _Thread(match.thread, match.conversation, match.hint, match.chars)
        thread.tokens, thread.answer = prompt_tokens or match.context, answer_tokens
        thread.marks = match.marks + before + ((match.hint,) if match.hint else ())
        self._threads[thread.key] = thread
        for mark in thread.marks:
            self._by_mark[mark] = thread
        if len(self._threads) > self._capacity:
            self._unindex(self._threads.popitem(last=False)[1])
        if prompt_tokens:
            self._counted += prompt_tokens
            weight = max(min(0.3, prompt_tokens / 4000), prompt_tokens / (self._counted + 500))
            measured = min(8.0, max(1.0, match.chars / prompt_tokens))
            self._chars_per_token += weight * (measured - self._chars_per_token)

    def _extend(
        self, match: Match, known: _Thread, prompt: Prompt, sizes: list[int], depth: int, mark: int
    ) -> None:
        match.parent = known.key
        common = sizes[depth]
        if mark == known.marks[0]:
            match.shared = known.tokens
            match.context = known.tokens + self._tokens(max(0, match.chars - known.chars))
            if depth + 1 < len(sizes) and prompt.messages[depth + 1].role == "assistant":
                reply = min(known.answer, self._tokens(sizes[depth + 1] - common))
                match.shared = min(match.context, match.shared + reply)
        else:
            match.shared = known.tokens * min(common, known.chars) // known.chars
            match.context = match.shared + self._tokens(match.chars - common)
        if not _same_session(known, match.hint):
            return
        # A long system prompt says nothing of whether two histories are one.
        head = _size(prompt.head)
        if mark == known.marks[0] or 2 * (common - head) >= known.chars - head:
            match.thread, match.conversation = known.key, known.conversation
        elif any(message.role == "assistant" for message in prompt.messages[: depth + 1]):
            match.conversation = known.conversation

    def _tokens(self, chars: int) -> int:
        return round(chars / self._chars_per_token)

    def _unindex(self, thread: _Thread) -> None:
        for mark in thread.marks:
            if self._by_mark.get(mark) is thread:
                del self._by_mark[mark]


def _size(text: str) -> int:
    """In UTF-8, where a token is about as long in any script."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _marks(loose: list[int], head: int) -> tuple[int, ...]:
    """The whole prompt first, then the few prefixes that are worth a look-up."""
    if not loose:
        return ()
    last = len(loose) - 1
    depths = list(range(last, max(-1, last - RECENT_MARKS), -1))
    while depths[-1]:
        depths.append(depths[-1] // 4)
    return (*(loose[depth] ^ head for depth in depths), *loose[-2:])


def _same_session(known: _Thread, hint: int | None) -> bool:
    return hint is None or known.hint is None or hint == known.hint
