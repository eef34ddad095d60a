"""Settings as a commented YAML file."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from draftgate.config.schema import OFF
from draftgate.config.text import printable
from draftgate.engine.args.llama_args import LlamaArgs

_PLAIN = re.compile(r"[A-Za-z_./~][\w./~@+-]*( [\w./~@+-]+)*")
_NOT_TEXT = re.compile(r"~|null|true|false|yes|no|on|off|y|n|\.(inf|nan|\d.*)", re.IGNORECASE)
_COMMENTS = {
    "api_keys": "Or leave this out and set DRAFTGATE_API_KEYS, in the environment or in .env.",
    "api_key_file": "One key on each line.",
    "allow_anonymous": "Anyone on the network can use it. To need a key, add api_keys: [KEY].",
    "router": "Every request must name one of the models.",
    "models_max": "The most models that are loaded at once.",
}
_HEADER = """\
# Written by `draftgate import`. Check it with `draftgate doctor`; serve it with `draftgate serve`.
# Relative paths start at this file's folder."""
_MODEL_COMMENTS = {
    "args": "Shared by every profile.",
    "search": "Derive more profiles, and try them while the gateway is idle.",
}
_PROFILES = "The first serves until there is evidence; then whichever is fastest for a request."
_RULES = """\
# Rules are optional, and most set-ups are faster without them:
# max_context: 4k      # not past this many tokens of context
# turns: first         # first, follow-up or any
# min_acceptance: 0.4  # rest it where live acceptance is lower"""


def write_config(settings: Mapping[str, Any], notices: Sequence[str]) -> str:
    lines = [_HEADER]
    for notice in notices:
        lines += textwrap.wrap(
            printable(notice),
            98,
            initial_indent="# - ",
            subsequent_indent="#   ",
            break_on_hyphens=False,
        )
    lines.append("")
    for key, value in settings.items():
        if key != "models":
            lines += _entry(key, value, _COMMENTS.get(key))
    lines.append("models:")
    for name, model in settings["models"].items():
        lines += _indented([f"{_scalar(name)}:", *_indented(_model(model))])
    return "\n".join(lines) + "\n"


def _model(model: Mapping[str, Any]) -> Iterator[str]:
    for key, value in model.items():
        if key != "profiles":
            yield from _entry(key, value, _MODEL_COMMENTS.get(key))
    yield from (f"# {_PROFILES}", "profiles:")
    rules = _RULES.split("\n")
    for name, profile in model["profiles"].items():
        if not profile:
            yield f"  {_scalar(name)}: {{}}" + "  # no speculation" * (name == OFF)
            continue
        lines = [line for key, value in profile.items() for line in _entry(key, value)]
        if name != OFF:
            lines, rules = lines + rules, []
        yield from _indented([f"{_scalar(name)}:", *_indented(lines)])


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _entry(key: str, value: Any, comment: str | None = None) -> list[str]:
    lines = [f"# {comment}"] if comment else []
    if isinstance(value, LlamaArgs):
        if all(token.isprintable() for token in value.tokens):
            options = [" ".join(map(_quoted, option.tokens)) for option in value.options]
            return [*lines, f"{key}: >-", *_indented(options)]
        value = list(value.tokens)
    if isinstance(value, Mapping):
        pairs = [f"{_scalar(name)}: {_scalar(item)}" for name, item in value.items()]
        return [*lines, f"{key}:", *_indented(pairs)]
    text = f"[{', '.join(map(_scalar, value))}]" if isinstance(value, list) else _scalar(value)
    return [*lines, f"{key}: {text}"]


def _quoted(token: str) -> str:
    return token if re.fullmatch(r"~/[\w./-]*", token) else shlex.quote(token)


def _scalar(value: str | int) -> str:
    """Quoted wherever any YAML reader, 1.1 included, could take it for something else."""
    if isinstance(value, int):
        return str(value).lower()
    if _PLAIN.fullmatch(value) and not _NOT_TEXT.fullmatch(value):
        return value
    if value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    escaped = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in value)
    return f'"{"".join(escaped)}"'
