"""What a gateway has learned, kept in `state_dir`. It holds counts and hashes, never text."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import orjson
from filelock import FileLock
from pydantic import ValidationError

log = logging.getLogger(__name__)

FORMAT = 1
FILE_NAME = "speeds.json"
MAX_FILE_SIZE = 64 * 2**20  # bytes
LOCK_TIMEOUT = 10.0  # seconds
ENTRIES_KEPT = 400  # in each section; those unused for longest go first

Section = Literal["profiles", "models", "binaries"]
Sections = dict[str, dict[str, dict[str, Any]]]

T = TypeVar("T")


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE_NAME
        self._sections: Sections = {s: {} for s in get_args(Section)}
        self._own: set[tuple[str, str]] = set()  # entries that this process has put
        self._writable = True
        self._warned = False

    def load(self) -> None:
        """Blocks."""
        try:
            if self.path.stat().st_size > MAX_FILE_SIZE:
                raise ValueError("it is too large")
            self._read(orjson.loads(self.path.read_bytes().removeprefix(b"\xef\xbb\xbf")))
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            self.set_aside(str(error))

    def _read(self, data: Any) -> None:
        if not isinstance(data, dict) or type(data.get("format")) is not int:
            raise ValueError("it names no format")
        if data["format"] > FORMAT:
            self._writable = False
            log.warning(
                "%s was written by a newer draftgate, so it is left as it is and nothing learned "
                "now is kept. Upgrade, or use another state_dir.",
                self.path,
            )
            return
        sections = {name: data.get(name, {}) for name in self._sections}
        for name, section in sections.items():
            if not isinstance(section, dict) or not all(map(_is_entry, section.values())):
                raise ValueError(f"its {name} are not readable")
        self._sections = sections

    def keep_unchanged(self) -> None:
        """Nothing is written from now on."""
        self._writable = False

    def is_lost(self) -> bool:
        """Whether there is something to keep, and no file. Blocks."""
        return any(self._sections.values()) and not os.access(self.path, os.F_OK)

    def set_aside(self, cause: str) -> None:
        """Keep a damaged file for its owner. Whatever could be read of it is still used."""
        aside = self.path.with_name(f"{FILE_NAME}.damaged-{time.time_ns() // 10**6}")
        with suppress(OSError):
            self.path.replace(aside)
            log.warning("%s is damaged (%s) and was moved to %s.", self.path, cause, aside.name)

    def get(self, section: Section, key: str, field: str) -> Any:
        return self._sections[section].get(key, {}).get(field)

    def read(self, section: Section, key: str, field: str, parse: Callable[[Any], T]) -> T | None:
        """None where nothing is stored, or `parse` raises ValueError for what is."""
        data = self.get(section, key, field)
        try:
            return None if data is None else parse(data)
        except ValueError as error:
            is_pydantic = isinstance(error, ValidationError)  # whose message takes many lines
            self.set_aside(f"its {field} field is not readable" if is_pydantic else str(error))
            return None

    def put(self, section: Section, key: str, **fields: Any) -> None:
        entries = self._sections[section]
        entries[key] = {**entries.get(key, {}), **fields, "used": int(time.time())}
        self._own.add((section, key))
        if len(entries) > ENTRIES_KEPT:
            del entries[min(entries, key=lambda name: entries[name]["used"])]

    def snapshot(self) -> Callable[[], None]:
        """Returns the write of what is known now, which blocks."""
        sections = {name: dict(entries) for name, entries in self._sections.items()}
        return partial(self._write, sections, frozenset(self._own))

    def _write(self, sections: Sections, own: frozenset[tuple[str, str]]) -> None:
        """A reader finds the old file or the new one, never a part."""
        if not self._writable:
            return
        part = self.path.with_suffix(".partial")
        try:
            with FileLock(self.path.with_suffix(".lock"), timeout=LOCK_TIMEOUT):
                theirs = Store(self.path.parent)  # another `run` may have written since
                theirs.load()
                if not theirs._writable:
                    self._writable = False
                    return
                whole = {"format": FORMAT, **_merged(sections, theirs._sections, own)}
                with part.open("wb") as file:
                    file.write(orjson.dumps(whole, option=orjson.OPT_NON_STR_KEYS))
                    file.flush()
                    os.fsync(file.fileno())
                part.replace(self.path)
            self._warned = False
        except OSError as error:
            if not self._warned:
                cause = error.strerror or "another draftgate keeps it locked"
                log.warning("Learned speeds cannot be saved to %s: %s.", self.path, cause)
            self._warned = True


def _merged(ours: Sections, theirs: Sections, own: frozenset[tuple[str, str]]) -> Sections:
    """The file's entries stand, but for those that this process has put."""
    merged = {}
    for name, entries in ours.items():
        news = {key: entry for key, entry in theirs[name].items() if (name, key) not in own}
        by_use = sorted((entries | news).items(), key=lambda item: item[1]["used"])
        merged[name] = dict(by_use[-ENTRIES_KEPT:])
    return merged


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and type(entry.get("used")) is int
