"""What the doctor reports."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum


class Level(StrEnum):
    ERROR = "error"  # a profile cannot serve
    WARNING = "warning"  # it serves, but slower or less safely than meant
    NOTE = "note"  # worth knowing of a healthy set-up too


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    code: str
    cause: str
    fix: str
    where: tuple[str, ...] = ()  # models, or MODEL@PROFILE; none for the machine or the config

    def at(self, *where: str) -> "Finding":
        return replace(self, where=where)


def error(code: str, cause: str, fix: str) -> Finding:
    return Finding(Level.ERROR, code, cause, fix)


def warning(code: str, cause: str, fix: str) -> Finding:
    return Finding(Level.WARNING, code, cause, fix)


def note(code: str, cause: str, fix: str = "None is needed.") -> Finding:
    return Finding(Level.NOTE, code, cause, fix)


def from_message(code: str, message: str, otherwise: str) -> Finding:
    """An error's message, whose last sentence is the fix."""
    cause, stop, fix = message.rpartition(". ")
    return error(code, f"{cause}.", fix) if stop else error(code, message, otherwise)


def collated(findings: Iterable[Finding]) -> list[Finding]:
    """The gravest first, and one finding where several profiles share it."""
    places: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        places.setdefault(finding.at(), {}).update(dict.fromkeys(finding.where))
    merged = [finding.at(*where) for finding, where in places.items()]
    return sorted(merged, key=lambda finding: list(Level).index(finding.level))


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
