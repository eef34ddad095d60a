"""Reads the text files that users write, however their editor saved them."""

import codecs
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import BinaryIO

from draftgate.errors import ConfigError

MAX_BYTES = 2**20

_INVISIBLE = re.compile(r"[\u200b\u2060]|\x1b\[[0-9;]*[mK]")
# UTF-32's marks start like UTF-16's, so they come first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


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
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        # A legacy code page cannot be told from another, and a wrong guess would change a path.
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{name} is not a text file. Check the path, or save it as UTF-8.")
    # Files that were joined keep a mark at each seam, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if len(data) >= 2 and data[:2].count(0) == 1:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"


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
