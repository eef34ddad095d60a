"""Whether the machine is free to be measured on."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout
from platformdirs import user_state_path

from draftgate.memory import Gpu, read_utilisation

BUSY = 20  # per cent; a desktop stays under it
LOOKS, BETWEEN_LOOKS = 3, 0.6  # a reading covers up to a second, which may have been our own


async def is_gpu_busy(gpus: Iterable[Gpu]) -> bool:
    """By its work, and not by memory that is merely held."""
    indices = [gpu.index for gpu in gpus]
    for look in range(LOOKS if indices else 0):
        await asyncio.sleep(BETWEEN_LOOKS * bool(look))
        readings = await asyncio.to_thread(read_utilisation)
        if all(readings.get(index, 0) < BUSY for index in indices):
            return False
    return bool(indices)


@contextmanager
def turn_to_measure() -> Iterator[bool]:
    """False while another gateway of this user measures, whose loads show no utilisation."""
    lock = FileLock(user_state_path("draftgate", appauthor=False) / "measuring.lock")
    is_ours = True
    with suppress(OSError):  # with nowhere to keep it, utilisation alone decides
        try:
            lock.acquire(timeout=0)
        except Timeout:
            is_ours = False
    try:
        yield is_ours
    finally:
        lock.release(force=True)
