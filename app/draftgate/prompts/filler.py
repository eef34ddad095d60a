"""Text to fill a context with: real prose and code, taken from Python's own library."""

import random
import re
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftgate.config.text import read_text
from draftgate.errors import ConfigError

LEAST_CHARACTERS = 20_000
MAX_FILLER_BYTES = 16 * 2**20
_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_DEFINITION = re.compile(r"\n\n+(?=def |class )")
_SENTENCES = re.compile(r"[A-Z][^>={}_*]{100,}")


@dataclass(frozen=True, slots=True)
class Filler:
    prose: Sequence[str]
    code: Sequence[str]

    @classmethod
    def load(cls, own: Path | None = None) -> "Filler":
        """Blocks. A user's own file stands in for both kinds."""
        if own is not None:
            pieces = _own_pieces(own)
            return cls(pieces, pieces)
        sources = [_read(path) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
        documents = [*_manual(), *(text for s in sources for text in _DOCSTRING.findall(s))]
        paragraphs = (" ".join(p.split()) for text in documents for p in text.split("\n\n"))
        prose = [p for p in dict.fromkeys(paragraphs) if _SENTENCES.fullmatch(p)]
        definitions = (d.strip() for source in sources for d in _DEFINITION.split(source)[1:])
        code = [d for d in dict.fromkeys(definitions) if 300 <= len(d) <= 6000]
        if min(sum(map(len, prose)), sum(map(len, code))) < LEAST_CHARACTERS:
            raise ConfigError("this Python has no library sources to quote. Give --filler FILE.")
        return cls(prose, code)


def passage(pieces: Sequence[str], characters: int, seed: str) -> str:
    """No piece comes twice until all have come once."""
    chosen, length = [], 0
    for piece in _shuffled(pieces, random.Random(seed)):
        if length >= characters:
            break
        chosen.append(piece)
        length += len(piece) + 2
    return "\n\n".join(chosen)[:characters]


def _shuffled(pieces: Sequence[str], generator: random.Random) -> Iterator[str]:
    while True:
        yield from generator.sample(pieces, len(pieces))


def _own_pieces(path: Path) -> list[str]:
    text = read_text(path, limit=MAX_FILLER_BYTES)
    if len(text.strip()) < LEAST_CHARACTERS:
        raise ConfigError(
            f"{path} is too short to fill a context without repeating itself, which would flatter "
            f"a drafter. Give at least {LEAST_CHARACTERS:,} characters."
        )
    # Cut near a line's end, whether or not the file has paragraphs.
    return [piece for piece in re.findall(r"(?s).{1,1000}[^\n]{0,500}", text) if piece.strip()]


def _manual() -> list[str]:
    with suppress(ImportError):
        from pydoc_data.topics import topics

        return list(topics.values())
    return []


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
