"""llama.cpp's INI syntax, and its own `config.ini` as the flags that it stands for."""

import configparser
import re
from pathlib import Path

from draftgate.engine.args import flags, variables
from draftgate.engine.args.llama_args import LlamaArgs, Option
from draftgate.engine.process.binary import BinaryInfo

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
    return {
        name.partition(":")[2].strip(): {k: _unquoted(k, v) for k, v in parser[name].items()}
        for name in parser.sections()
    }


def _unquoted(key: str, value: str) -> str:
    """llama.cpp keeps quotes, which makes nonsense of any value but free text."""
    flag = variables.flag_for(key) or flags.canonical(f"--{key}")
    quoted = re.fullmatch(r"""(["'])(.*)\1""", value)
    return quoted[2] if quoted and flag not in flags.TAKES_ANY_TEXT else value


def read_settings(text: str, binary: BinaryInfo) -> tuple[LlamaArgs, list[str]]:
    """The arguments that the file adds to every command, and the keys that the server skips.

    Raises ValueError for a malformed file.
    """
    sections = read_sections(text)
    options, skipped = [], []
    for key, value in (e for name in ("*", "default") for e in sections.get(name, {}).items()):
        spellings = (binary.variables.get(key, ""), f"--{key}", f"-{key}")
        if key == "version":
            continue
        # Unlike the command line, this file takes a name only as the help spells it.
        if flag := next((each for each in spellings if each in binary.placeholders), None):
            options.append(_option(flag, value, binary))
        else:
            skipped.append(key)
    return LlamaArgs.of(filter(None, options)), skipped


def _option(flag: str, value: str, binary: BinaryInfo) -> Option | None:
    if binary.placeholders[flag]:
        return Option(flag, (value,))
    flag = flag if value.lower() in variables.TRUE else flags.negation(flag)
    return Option(flag) if binary.accepts(flag) else None
