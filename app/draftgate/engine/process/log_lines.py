"""Which parts of a server's output may go to the gateway's log. No I/O.

A loaded server quotes requests in its errors, and whole prompts under --verbose. So only lines
that are known are kept, and of those only the known words and the figures.
"""

import re

LEFT_OUT = " […]"

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_START = re.compile(
    r"""(?:(?:\d+(?:\.\d+){3}[ ])?(?P<level>[IWED])[ ])?
        (?P<source>(?:slot|srv|spec|que|res)[ ]+[\w()]{1,16}:[ ]+
            (?:id[ ]+\d+[ ]\|[ ]task[ ]-?\d+[ ]\|)?)?[ -]*""",
    re.VERBOSE,
)
# How the messages start that explain a slow or a failed request.
_MESSAGES = (
    *("new prompt", "cached n_tokens", "prompt processing", "n_gen =", "n_decoded =", "n_past ="),
    *("prompt eval time =", "eval time =", "total time =", "draft acceptance", "stop processing"),
    *("selected slot by LRU", "selected slot by LCP similarity", "slot context shift"),
    *("saving prompt with length", "found better prompt with", "prompt state size"),
    *("cache size limit reached", "making room for prompt cache entry", "purging slot"),
    *("restored context checkpoint", "erased invalidated context checkpoint", "cancel task"),
    "forcing full prompt re-processing due to lack of cache data",
    "failed to find free space in the KV cache, retrying with smaller batch size",
    *("failed to decode draft batch", "failed to restore state", "failed to parse grammar"),
    *("Context size has been exceeded", "Compute error", "task id ="),
    *("server is entering sleeping state", "server is exiting sleeping state"),
)
_WORDS = (
    *("ms per token", "tokens per second", "tokens", "ms", "t/s", "s", "MiB", "accepted", "rate"),
    *("generated", "mean len", "progress", "done", "thold", "end", "with", "memory_seq_rm"),
    *("total state size", "draft", "removing oldest entry", "exceeds cache size limit", "skipping"),
    *("error: request", "exceeds the available context size", "try increasing it"),
)
_FIGURE = r"[a-z_.\d]{1,20} = +-?\d|[-\d\s.,:=/%>()\[\]]"
_KNOWN = re.compile(rf"(?:{'|'.join(_MESSAGES)})(?:{_FIGURE}|(?:{'|'.join(_WORDS)})\b)*+")
_TIMING = re.compile(r".* time = .* ms / .* tokens|draft acceptance")
_OF_A_LOAD = re.compile(r"buffer size|offloaded \d|\bbuild(_info)?:? b?\d|^initializing.*n_slots")
_OF_A_CRASH = re.compile(
    r"""[\w./-]+\.(?:cpp|cuh?|c|h|m):\d+:[ ](?:GGML_ASSERT\(.*\)[ ]failed|fatal[ ]error|\w+[ ]error)
      | (?:CUDA|ROCm)[ ]error:[ ][\w -]+
      | current[ ]device:[ ]\d+,[ ]in[ ]function[ ]\w+[ ]at[ ]\S+
      | terminate[ ]called[ ]after[ ]throwing[ ]an[ ]instance[ ]of[ ]'[\w:]+'
      | \S+\([\w+]*\)[ ]?\[0x[0-9a-f]+\] | \#\d+[ ]+0x[0-9a-f]+[ ]in[ ][\w:]+  # a backtrace""",
    re.VERBOSE,
)


def of_a_load(line: str) -> str | None:
    """No request has come yet, so a line is kept whole, if it tells of trouble or of sizes."""
    level, source, message = _parts(line)
    is_kept = level in ("W ", "E ") or _OF_A_LOAD.search(message)
    return level + source + message if is_kept and message else None


def of_serving(line: str) -> str | None:
    level, source, message = _parts(line)
    known = found[0] if (found := _KNOWN.match(message)) else ""
    # A line with no level and no source may be part of a quoted prompt. Timings have neither.
    is_known = known and level != "D " and (level or source or _TIMING.match(known))
    if not (is_known or (level in ("W ", "E ") and message)):
        return None
    return (level + source + known).rstrip() + LEFT_OUT * (known != message)


def of_a_crash(line: str) -> str | None:
    """The lines in which a dying server names places in its own code."""
    message = _parts(line)[2]
    return message if _OF_A_CRASH.fullmatch(message) else None


def _parts(line: str) -> tuple[str, str, str]:
    """Its level, the function and slot that it comes from, and its message."""
    line = _COLOUR.sub("", line).rstrip()
    start = _START.match(line)
    assert start  # all of it is optional
    level, source = (" ".join((start[part] or "").split()) for part in ("level", "source"))
    return level and f"{level} ", source and f"{source} ", line[start.end() :]
