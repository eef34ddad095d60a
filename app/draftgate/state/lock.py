"""Who holds `state_dir`. The system frees a lock however its process ends. All of this blocks.

Every holder has a private folder, locked while it lives. Several `run`s share the state folder;
any other command keeps the folder's own lock for as long as it runs.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from draftgate.errors import DraftgateError

LOCK = "lock"
HOLDER = "holder"  # apart from the lock, which Windows would not let us read
PRIVATE = "private-"
LOCK_TIMEOUT = 1.0  # seconds for which another may hold a lock, only to enter or to look
_AT = " at "
KEY = "key"
# The gateway accepts this key beside the configured ones. It is written only to the private
# folder, so the commands of the user who started the gateway need no other.
OWNER_KEY = secrets.token_urlsafe(24)


@dataclass(frozen=True, order=True, slots=True)
class RunningGateway:
    url: str
    pid: int
    key: str = field(repr=False)


class StateLock:
    def __init__(self, state_dir: Path, purpose: str) -> None:
        self.private_folder = state_dir.absolute() / f"{PRIVATE}{secrets.token_hex(4)}"
        self._folder = state_dir
        self._shares = purpose == "run"
        self._name = f"draftgate {purpose} (pid {os.getpid()})"
        self._folder_lock = FileLock(state_dir / LOCK, thread_local=False)
        self._private_lock = FileLock(self.private_folder / LOCK, thread_local=False)

    def __enter__(self) -> Self:
        self._enter()
        return self

    def __exit__(self, *_: object) -> None:
        self._release()
        shutil.rmtree(self.private_folder, ignore_errors=True)

    def publish(self, url: str) -> None:
        """Where other commands find this gateway."""
        self._name += _AT + url
        with suppress(OSError):
            (self.private_folder / HOLDER).write_text(self._name, encoding="utf-8")

    def renew(self) -> None:
        """A lock on a file that was deleted keeps nobody out. Raises DraftgateError."""
        if not (self._private_lock.is_locked and Path(self._private_lock.lock_file).exists()):
            self._release()
            self._enter()

    def _release(self) -> None:
        self._private_lock.release(force=True)
        self._folder_lock.release(force=True)

    def _enter(self) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder_lock.acquire(timeout=LOCK_TIMEOUT)
            others = self._remove_stale_folders()
            if others and not self._shares:
                raise self._in_use(others[0])
            (self._folder / HOLDER).write_text(self._name, encoding="utf-8")
            self._take_a_private_folder()
        except Timeout:
            raise self._in_use(_read(self._folder / HOLDER)) from None
        except OSError as error:
            raise DraftgateError(
                f"cannot write to the state folder {self._folder}: {error.strerror}. "
                "Set state_dir (DRAFTGATE_STATE_DIR) to a folder that this user can write."
            ) from None
        finally:
            if self._shares or not self._private_lock.is_locked:
                self._folder_lock.release(force=True)

    def _remove_stale_folders(self) -> list[str]:
        """Slot files hold users' text, so none may outlive its process. Returns who is left."""
        held = list(_held_folders(self._folder))
        for folder in self._folder.glob(f"{PRIVATE}*"):
            if folder not in held and folder.absolute() != self.private_folder:
                shutil.rmtree(folder, ignore_errors=True)
        return [_read(folder / HOLDER) for folder in held]

    def _take_a_private_folder(self) -> None:
        self.private_folder.mkdir(mode=0o700, exist_ok=True)
        (self.private_folder / KEY).touch(mode=0o600)
        (self.private_folder / KEY).write_text(OWNER_KEY, encoding="utf-8")
        (self.private_folder / HOLDER).write_text(self._name, encoding="utf-8")
        self._private_lock.acquire(timeout=LOCK_TIMEOUT)

    def _in_use(self, holder: str) -> DraftgateError:
        return DraftgateError(
            f"{self._folder} is in use by {holder or 'another draftgate'}. Stop it, or give this "
            "one another state_dir (DRAFTGATE_STATE_DIR)."
        )


def running_gateways(state_dir: Path) -> list[RunningGateway]:
    return sorted(
        RunningGateway(found[2], int(found[1]), _read(folder / KEY))
        for folder in _held_folders(state_dir)
        if (found := re.search(rf"pid (\d+)\){_AT}(.+)", _read(folder / HOLDER)))
    )


def _held_folders(state_dir: Path) -> Iterator[Path]:
    for path in state_dir.glob(f"{PRIVATE}*/{LOCK}"):
        try:
            with FileLock(path, timeout=0):
                continue
        except Timeout:
            yield path.parent
        except OSError:  # another user's
            continue


def _read(file: Path) -> str:
    with suppress(OSError, ValueError):
        return file.read_text(encoding="utf-8")
    return ""
