"""NVIDIA GPUs, as the driver's management library reports them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int  # as nvidia-smi numbers it
    model: str
    uuid: str
    total: int | None  # None: it has no memory of its own, as on a DGX Spark
    free: int | None

    @property
    def name(self) -> str:
        return f"gpu{self.index}"


def read_gpus() -> tuple[Gpu, ...]:
    gpus = []
    with _handles() as handles:
        for index, handle in handles.items():
            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                total, free = (memory.total, memory.free) if memory.total else (None, None)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                    continue  # lost, or not ours to use
                total = free = None
            model = _text(pynvml.nvmlDeviceGetName, handle)
            gpus.append(Gpu(index, model, _text(pynvml.nvmlDeviceGetUUID, handle), total, free))
    return tuple(gpus)


def read_processes() -> dict[int, dict[int, int | None]]:
    """Bytes by pid, then by GPU index. Windows lists the processes, but with no figures."""
    processes: dict[int, dict[int, int | None]] = {}
    with _handles() as handles:
        for index, handle in handles.items():
            try:
                running = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            except pynvml.NVMLError:
                continue
            for process in running:
                processes.setdefault(process.pid, {})[index] = process.usedGpuMemory
    return processes


def read_utilisation() -> dict[int, int]:
    """By GPU index: the percentage of the last second or less in which a kernel ran."""
    with _handles() as handles:
        rates = {n: _answer(pynvml.nvmlDeviceGetUtilizationRates, h) for n, h in handles.items()}
    return {index: found.gpu for index, found in rates.items() if found is not None}


@contextmanager
def _handles() -> Iterator[dict[int, Any]]:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError, OSError):  # no library, no driver, or the two do not match
        yield {}
        return
    try:
        count = _answer(pynvml.nvmlDeviceGetCount) or 0
        found = {n: _answer(pynvml.nvmlDeviceGetHandleByIndex, n) for n in range(count)}
        yield {index: handle for index, handle in found.items() if handle is not None}
    finally:
        _answer(pynvml.nvmlShutdown)


def _answer(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # some WSL drivers garble the GPU's name
        return None


def _text(call: Callable[..., Any], handle: Any) -> str:
    value = _answer(call, handle) or ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
