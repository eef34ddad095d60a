"""Reads a line of `pgrep -a`, `ps` or `systemctl status`, where nothing is quoted."""

import re

from draftgate.engine.args import switches
from draftgate.engine.args.llama_args import LlamaArgs

# The shell's history, which is quoted, has two spaces after its number.
_LISTED = re.compile(
    r"""(?P<variables>(?:\w++=\S*+[ ]++)*+)
        (?: [└├─]*+\d++ | (?:\S++[ ]++){0,9}?\d++[ ].{0,120}?(?<!\S)[\d:-]+:\d\d(?:\.\d++)? )
        [ ](?P<program>\S{0,300}?llama(?:[-_]server\S*+|[ ]server?))[ ](?P<arguments>-.*+)""",
    re.VERBOSE,
)


def listed_command(line: str) -> list[str] | None:
    """None for any other line."""
    found = _LISTED.fullmatch(line)
    if found is None or line.endswith((" \\", " ^", " `")):
        return None
    words = [*found["variables"].split(), *found["program"].split()]
    for option in LlamaArgs(found["arguments"].split(" ")).options:
        is_one = option.values and switches.most_values(option.flag) == 1
        words += [option.flag, " ".join(option.values)] if is_one else option.tokens
    return words
