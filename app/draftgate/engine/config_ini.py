"""llama.cpp's INI syntax, and its own `config.ini` as the flags that it stands for."""

import configparser
from pathlib import Path

from draftgate.engine import flags, variables
from draftgate.engine.binary import BinaryInfo
from draftgate.engine.llama_args import LlamaArgs, Option

SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")  # no variable keeps a backend from reading it


def read_sections(text: str) -> dict[str, dict[str, str]]:
    """Keys above any section are in `default`. Raises ValueError for a malformed file."""
    parser = configparser.ConfigParser(
        delimiters=("=",), interpolation=None, strict=False, default_section=""
    )
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    # llama.cpp has no continuation lines, and a comment may start anywhere.
    lines = [line.partition(";")[0].partition("#")[0].strip() for line in text.split("\n")]
    # It also starts a repeated section afresh, so each gets a number of its own.
    numbered = (f"[{n}:{line[1:]}" if line[:1] == "[" else line for n, line in enumerate(lines))
    try:
        parser.read_file(["[:default]", *numbered])
    except configparser.ParsingError as error:
        line = error.errors[0][0] - 1
        raise ValueError(f"line {line} is neither `key = value` nor a [section]") from None
    return {name.partition(":")[2].strip(): dict(parser[name]) for name in parser.sections()}


def read_settings(text: str, binary: BinaryInfo) -> LlamaArgs:
    """Of the sections that apply to every command. Raises ValueError for a malformed file."""
    sections = read_sections(text)
    entries = (entry for name in ("*", "default") for entry in sections.get(name, {}).items())
    return LlamaArgs.of(filter(None, (_option(key, value, binary) for key, value in entries)))


def _option(key: str, value: str, binary: BinaryInfo) -> Option | None:
    """None for a key of another llama.cpp program, which the server skips too."""
    spellings = (binary.variables.get(key, ""), f"--{key}", f"-{key}")
    flag = next(filter(binary.accepts, spellings), None)
    if flag is None or key == "version":
        return None
    if binary.placeholders[flag]:
        return Option(flag, (value,))
    flag = flag if value.lower() in variables.TRUE else flags.negation(flag)
    return Option(flag) if binary.accepts(flag) else None
