"""NVIDIA GPUs, as the driver's management library reports them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml

from draftgate.engine.process.devices import REMOTE


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int  # as nvidia-smi numbers it
    model: str
    uuid: str
    total: int | None  # None: it has no memory of its own, as on a DGX Spark
    free: int | None
    bus_id: str = ""  # its PCI address, as llama.cpp writes it
    peer: str = ""  # the address of its RPC server, if it is not in this machine
    is_listed: bool = False  # by a llama-server binary, and not by NVML
    in_host: bool = False  # its `total` is a part of the host's memory

    @property
    def name(self) -> str:
        return REMOTE + self.peer if self.peer else f"gpu{self.index}"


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
            uuid = _text(pynvml.nvmlDeviceGetUUID, handle)
            address = _text(lambda card: pynvml.nvmlDeviceGetPciInfo(card).busId, handle)
            # NVML writes the PCI domain with eight digits, and llama.cpp with four.
            gpus.append(Gpu(index, model, uuid, total, free, address.lower().removeprefix("0000")))
    return tuple(gpus)


def read_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, such as (13, 3)."""
    with _handles() as handles:
        version = _answer(pynvml.nvmlSystemGetCudaDriverVersion) if handles else None
    return (version // 1000, version % 1000 // 10) if version else None


def read_processes() -> dict[int, dict[int, int | None]]:
    """Bytes by pid, then by GPU index. Windows lists the processes, but with no figures."""
    processes: dict[int, dict[int, int | None]] = {}
    with _handles() as handles:
        for index, handle in handles.items():
            for process in _answer(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ():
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
