"""What a gateway has learned, kept in `state_dir`. It holds counts and hashes, never text."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self, get_args

import orjson
from filelock import FileLock, Timeout

from draftgate.errors import DraftgateError

log = logging.getLogger(__name__)

FORMAT = 1
FILE_NAME = "speeds.json"
HOLDER = "holder"  # apart from the lock, which Windows would not let us read
MAX_FILE_SIZE = 64 * 2**20
ENTRIES_KEPT = 400  # in each section; those unused for longest go first

Section = Literal["profiles", "models", "binaries"]


class StateLock:
    """Holds `state_dir` for one command. The system frees the lock however the process ends."""

    def __init__(self, state_dir: Path, purpose: str) -> None:
        self._folder = state_dir
        self._name = f"draftgate {purpose} (pid {os.getpid()})"
        self._lock = FileLock(state_dir / "lock", thread_local=False)

    def __enter__(self) -> Self:
        self._acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release(force=True)

    def publish(self, url: str) -> None:
        """Where `tune` finds the gateway that holds the folder. Blocks."""
        self._name += f" at {url}"
        with suppress(DraftgateError):
            self._acquire()

    def gateway_url(self) -> str | None:
        """Of the gateway that holds the folder now, if one does. Blocks."""
        with suppress(DraftgateError), self:
            return None
        return self._holder().partition(") at ")[2] or None

    def renew(self) -> None:
        """A lock on a file that was deleted keeps nobody out. Blocks; raises DraftgateError."""
        if not (self._lock.is_locked and Path(self._lock.lock_file).exists()):
            self._lock.release(force=True)
            self._acquire()

    def _holder(self) -> str:
        with suppress(OSError, ValueError):
            return (self._folder / HOLDER).read_text(encoding="utf-8")
        return ""

    def _acquire(self) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
            (self._folder / HOLDER).write_text(self._name, encoding="utf-8")
        except Timeout:
            name = self._holder() or "another draftgate"
            raise DraftgateError(
                f"{self._folder} is in use by {name}. Stop it, or give this one another state_dir "
                "(DRAFTGATE_STATE_DIR)."
            ) from None
        except OSError as error:
            raise DraftgateError(
                f"cannot write to the state folder {self._folder}: {error.strerror}. "
                "Set state_dir (DRAFTGATE_STATE_DIR) to a folder that this user can write."
            ) from None


class Store:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE_NAME
        self._sections: dict[str, dict[str, dict[str, Any]]] = {s: {} for s in get_args(Section)}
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

    def put(self, section: Section, key: str, **fields: Any) -> None:
        entries = self._sections[section]
        entries[key] = {**entries.get(key, {}), **fields, "used": int(time.time())}
        if len(entries) > ENTRIES_KEPT:
            del entries[min(entries, key=lambda name: entries[name]["used"])]

    def dump(self) -> bytes:
        return orjson.dumps({"format": FORMAT, **self._sections}, option=orjson.OPT_NON_STR_KEYS)

    def write(self, data: bytes) -> None:
        """Blocks. A reader finds the old file or the new one, never a part."""
        if not self._writable:
            return
        partial = self.path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
            self._warned = False
        except OSError as error:
            if not self._warned:
                log.warning("Learned speeds cannot be saved to %s: %s.", self.path, error.strerror)
            self._warned = True


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and type(entry.get("used")) is int
