"""The configs that the search chooses among. Their keys mean nothing to it."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Source:
    """Something that can draft: a built-in head, a drafter's file, or n-grams."""

    key: str
    default_length: int | None = None  # None: it has no length to set
    max_length: int | None = None  # None: no other length is tried
    predictable: bool = False  # at p-min 0, every step drafts the whole length
    takes_p_min: bool = False
    chains: bool = False  # an n-gram drafter can be put before it
    ngram: bool = False  # it drafts from text that its process has seen


@dataclass(frozen=True, slots=True)
class Candidate:
    """One config. If no `Source` has its key, it is measured as it is and never varied."""

    source: str
    length: int | None = None
    p_min: float = 0.0
    chained: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.p_min or self.chained)

    @property
    def key(self) -> str:
        return f"{self.source}|{self.length or 0}|{float(self.p_min)}|{int(self.chained)}"

    @classmethod
    def from_key(cls, key: object) -> Self:
        """Raises ValueError for anything that `key` cannot have given."""
        if not isinstance(key, str):
            raise ValueError("a candidate's key is not text")
        source, length, p_min, chained = key.rsplit("|", 3)
        found = cls(source, int(length) or None, float(p_min), chained == "1")
        if found.key != key or int(length) < 0 or not 0 <= found.p_min <= 1:
            raise ValueError("a candidate's key is out of range")
        return found


OFF = Candidate("off")
