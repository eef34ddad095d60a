"""The machine's memory, and the GPUs that a child process will see."""

import hashlib
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftgate.memory.footprint import HOST
from draftgate.memory.host import read_host
from draftgate.memory.nvml import Gpu, read_gpus

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True, slots=True)
class Devices:
    host_total: int
    host_free: int
    gpus: tuple[Gpu, ...] = ()
    processor: str = ""
    metal: bool = False  # Apple silicon: the GPU reads the mapped weights where they lie

    def visible(self, env: Mapping[str, str]) -> tuple[Gpu, ...]:
        """The GPUs of a child with `env` over ours. CUDA stops at the first entry it rejects."""
        listed = env.get(VISIBLE, os.environ.get(VISIBLE))
        if listed is None:
            return self.gpus
        chosen: list[Gpu] = []
        for entry in map(str.strip, listed.split(",")):
            matches = [
                gpu
                for gpu in self.gpus
                if entry == str(gpu.index)
                or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
            ]
            if len(matches) != 1 or matches[0] in chosen:
                break
            chosen += matches
        return tuple(chosen)

    def total(self, device: str) -> int:
        return next((g.total for g in self.gpus if g.name == device and g.total), self.host_total)


def memory_of(gpu: Gpu) -> str:
    """The device whose memory a GPU's buffers take."""
    return gpu.name if gpu.total else HOST


def read_devices() -> Devices:
    metal = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return Devices(*read_host(), read_gpus(), _processor(), metal)


def device_fingerprint(devices: Devices, env: Mapping[str, str]) -> str:
    """Changes when a child's hardware does, so that speeds measured on other hardware lapse."""
    parts = [devices.processor, *(gpu.model for gpu in devices.visible(env))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
