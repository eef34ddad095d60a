"""The folder that keeps what the demo fetched, shared by every draftgate of this user."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from rich.console import Console

from draftgate.errors import DraftgateError


def cache_folder() -> Path:
    return user_cache_path("draftgate", appauthor=False)


@contextmanager
def building(target: Path, console: Console) -> Iterator[None]:
    """Be the only process that builds `target`. The system frees the lock if this one is killed."""
    lock = FileLock(target.with_name(f"{target.name}.lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            console.print(f"Waiting for another process that fetches {target.name}", markup=False)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise DraftgateError(
            f"cannot write {target}: {error.strerror or error}. "
            "Check that the folder is writable and that its disk has 5 GB free."
        ) from error
