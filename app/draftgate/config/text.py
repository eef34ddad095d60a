"""Reads the text files that users write, however their editor saved them."""

import io
import json
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import BinaryIO

from draftgate.errors import ConfigError

MAX_BYTES = 2**20

_INVISIBLE = re.compile(r"[\u200b\u2060]|\x1b\[[0-9;]*[mK]")
# Left by joining files, by converting line ends twice, and by DOS. Each could hide a key's line.
_STRAY = re.compile(r"\ufeff|(?<!\r)\r+(?=\r\n)|\x1a\ufeff*\Z")


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The file's text, with no byte order mark and with `\\n` line ends."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path), limit)
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"{path} cannot be read: {cause}. Name a readable file.") from None


def read_stream(stream: BinaryIO, name: str, limit: int = MAX_BYTES) -> str:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise ConfigError(f"{name} is over {limit // 1024} KiB. Check that it is the right file.")
    return decode(data, name)


def decode(data: bytes, name: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # A legacy code page cannot be told from another, and a wrong guess would change a path.
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{name} is not a text file. Check the path, or save it as UTF-8.")
    return io.StringIO(_STRAY.sub("", text), newline=None).read()


def without_web_marks(text: str) -> str:
    """Undo what copying from a page or a terminal adds: odd spaces and colour codes."""
    return _INVISIBLE.sub("", text).replace("\xa0", " ")


def printable(text: str) -> str:
    """With nothing that could end a line or steer a terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` is most likely a slip for."""
    folded = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word[:100].lower(), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None
