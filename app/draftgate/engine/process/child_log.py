"""A child's output, bounded, and what it says about a failure."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterable

from draftgate.engine.process import log_lines
from draftgate.engine.process.log_file import LogFile

log = logging.getLogger(__name__)

STARTUP_LINES = 5000
RECENT_LINES = 200
LAST_LINES_OF_A_LOAD = 20  # that the gateway's log gets, when the load fails
LINE_LENGTH = 600
PROMPT_SIZES = 32
CUDA_FAILED = "failed to initialize CUDA"

_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\d+(?:\.\d+){3} [IWED] ")
_OUT_OF_MEMORY = (
    "out of memory",
    "unable to allocate",
    "failed to allocate",
    "outofdevicememory",
    "bad_alloc",
)
_UNKNOWN_FORMAT = ("unknown model architecture", "has offset", "invalid ggml type")
_BAD_ARGUMENT = (
    "error: invalid argument",
    "error: unknown argument",
    "error while handling argument",
    "legacy speculative option",
    "unknown speculative stage",
)
# The most telling first: later lines of a failure only say that it happened.
_CAUSES = (
    *_OUT_OF_MEMORY,
    *_UNKNOWN_FORMAT,
    *_BAD_ARGUMENT,
    "error while loading shared libraries",
    "couldn't bind",
    "invalid magic",
    "error loading model:",
    "failed to load draft model",
    "failed to create mtp context",
    "pre-allocated tensor",
    "ggml_assert",
    "cuda error",
    "failed to decode draft batch",
    "failed to process speculative batch",
)
_VAGUE_CAUSES = ("error", "failed", "exception")
_WARNINGS = {
    CUDA_FAILED: "CUDA failed to start, so it runs on the CPU",
    "speculative decoding not supported": "this model does not support speculation",
    "failed to initialize speculative": "speculation failed to start",
}
_ABORT = re.compile(r"[\w-]{1,40}\.(?:cpp|cu|c|h):\d+: (?:fatal error|GGML_ASSERT)")
_CHECKPOINTED = re.compile(r"llama_memory_(?:recurrent|hybrid)|creating\s+SWA KV cache")
_CACHED_PROMPT = re.compile(
    rb" - prompt \w+: +(\d{1,9}) tokens,(?: +\d+ discarded,)? checkpoints: +\d+, +"
    rb"(\d{1,9}\.\d+) MiB"
)
_WINDOW = re.compile(r"\bn_swa += (\d{1,9})")
_FLASH_ATTENTION = re.compile(
    r"Flash Attention (?:(?:was auto|not supported), set to )?(en|dis)abled"
)


class ChildLog:
    """Lines after the load may quote a prompt, so they never leave this object whole."""

    def __init__(self, label: str = "", file: LogFile | None = None) -> None:
        self.file = file
        self._label = label
        self.startup: list[str] = []
        self.cached_prompts: dict[int, int] = {}  # the latest that it listed: bytes by tokens
        self._recent: deque[bytes] = deque(maxlen=RECENT_LINES)
        self._unfinished = b""
        self._loading = True

    def feed(self, output: bytes) -> None:
        *lines, unfinished = (self._unfinished + output).split(b"\n")
        self._unfinished = unfinished[:LINE_LENGTH]
        self._recent.extend(line[:LINE_LENGTH] for line in lines)
        if self._loading:
            self.startup.extend(map(_clean, lines[: STARTUP_LINES - len(self.startup)]))
        self._pass_on(lines, log_lines.of_a_load if self._loading else log_lines.of_serving)
        for found in filter(None, map(_CACHED_PROMPT.search, lines)):
            self._note_size(int(found[1]), round(float(found[2]) * 2**20))

    def note_crash(self) -> None:
        if self._loading:
            self._pass_on(list(self._recent)[-LAST_LINES_OF_A_LOAD:], _without_decoration)
        else:
            self._pass_on(self._recent, log_lines.of_a_crash)

    def end_startup(self) -> None:
        self._loading = False
        self._recent.clear()

    @property
    def out_of_memory(self) -> bool:
        return _find(self._last_lines(), _OUT_OF_MEMORY) is not None

    @property
    def lost_a_peer(self) -> bool:
        return _find(self._last_lines(), ("remote rpc server crashed",)) is not None

    def cause(self) -> str | None:
        """The line that says why the child ended."""
        lines = self._last_lines()
        if not self._loading:
            lines = lines[-80:]  # a backtrace may follow the cause
            known = [cause for cause in _CAUSES if _find(lines, (cause,))][:1]
            places = [found[0] for line in lines if (found := _ABORT.search(line))][-1:]
            quoted = " and ".join(f'"{mark}"' for mark in known + places)
            return f"its output says {quoted}" if quoted else None
        # The server exits without flushing its log, so the last line need not be the cause.
        unnamed = f'its log names no cause, and ends with "{lines[-1]}"' if lines else None
        known_cause = _find(lines, _CAUSES) or _find(self.startup, _BAD_ARGUMENT)  # before its help
        return known_cause or _find(lines[-10:], _VAGUE_CAUSES) or unnamed

    def warning(self) -> str | None:
        """A fault that llama-server only logs, while it reports itself healthy."""
        found = (text for mark, text in _WARNINGS.items() if self._mentions(mark))
        return next(found, None)

    def flash_attention(self) -> str | None:
        """What `-fa auto` came to."""
        modes = {found[1] for line in self.startup if (found := _FLASH_ATTENTION.search(line))}
        return "off" if "dis" in modes else "on" if modes else None

    def cuda_failed(self) -> bool:
        return self._mentions(CUDA_FAILED)

    def unknown_format(self) -> str | None:
        """The line that says that a file is for another build."""
        return _find(self.startup, _UNKNOWN_FORMAT)

    def refused(self) -> bool:
        """Whether the load failed for a reason that lasts until the binary or a file changes."""
        return _find(self.startup, _UNKNOWN_FORMAT + _BAD_ARGUMENT) is not None

    def needs_checkpoints(self) -> bool:
        """Hybrid and sliding-window models keep state that a slot file leaves out."""
        return any(map(_CHECKPOINTED.search, self.startup))

    def sliding_window(self) -> int:
        """The model's window in tokens, or 0. It is logged before a drafter's."""
        return next((int(found[1]) for line in self.startup if (found := _WINDOW.search(line))), 0)

    def _pass_on(self, lines: Iterable[bytes], part_of: Callable[[str], str | None]) -> None:
        if log.isEnabledFor(logging.DEBUG):
            parts = (part_of(line[:LINE_LENGTH].decode(errors="replace")) for line in lines)
            if text := "\n".join(f"{self._label} | {part}" for part in parts if part):
                log.debug("%s", text)

    def _note_size(self, tokens: int, size: int) -> None:
        self.cached_prompts.pop(tokens, None)
        self.cached_prompts[tokens] = size
        if len(self.cached_prompts) > PROMPT_SIZES:
            del self.cached_prompts[next(iter(self.cached_prompts))]

    def _mentions(self, text: str) -> bool:
        return any(text in line for line in self.startup)

    def _last_lines(self) -> list[str]:
        return [line for line in map(_clean, (*self._recent, self._unfinished)) if line]


def _clean(line: bytes) -> str:
    return _without_decoration(line[:LINE_LENGTH].decode(errors="replace"))


def _without_decoration(line: str) -> str:
    return _DECORATION.sub("", line).strip()


def _find(lines: list[str], marks: tuple[str, ...]) -> str | None:
    lowered = [line.lower() for line in lines]
    hits = (lines[at] for mark in marks for at, line in enumerate(lowered) if mark in line)
    return next(hits, None)
