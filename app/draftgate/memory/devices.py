"""The machine's memory, and the GPUs that a child process will see."""

import hashlib
import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.process.devices import ListedDevice, list_devices, peers_of
from draftgate.memory.footprint import HOST
from draftgate.memory.host import read_host
from draftgate.memory.nvml import Gpu, read_gpus

VISIBLE = "CUDA_VISIBLE_DEVICES"
# Each of these picks GPUs by number, for the backend whose devices' names start so.
_SELECTORS = {
    "Vulkan": ("GGML_VK_VISIBLE_DEVICES",),
    "ROCm": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", VISIBLE),
    "CUDA": (VISIBLE,),
}
# llama.cpp does not list whether a GPU uses the host's memory, so its name has to tell.
_INTEGRATED = re.compile(r"Apple|GB10|llvmpipe|(?<![AB]\d{3}) Graphics")


@dataclass(frozen=True, slots=True)
class Devices:
    host_total: int
    host_free: int
    gpus: tuple[Gpu, ...] = ()
    processor: str = ""
    metal: bool = False  # Apple silicon: the GPU reads the mapped weights where they lie
    remote: tuple[Gpu, ...] = ()  # of RPC servers
    cuda_order: tuple[Gpu, ...] = ()  # `gpus` as CUDA numbers them, where NVML does otherwise
    selectors: tuple[str, ...] = (VISIBLE,)  # the variables that pick among `gpus`

    def visible(self, env: Mapping[str, str]) -> tuple[Gpu, ...]:
        """The GPUs of a child with `env` over ours. CUDA stops at the first entry it rejects."""
        entries = _selection(self.selectors, env)
        if entries is None:
            return self.cuda_order or self.gpus
        numbered = dict(enumerate(self.cuda_order)) or {gpu.index: gpu for gpu in self.gpus}
        chosen: list[Gpu] = []
        for entry in entries:
            matches = [
                gpu
                for number, gpu in numbered.items()
                if entry == str(number) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
            ]
            if len(matches) != 1 or matches[0] in chosen:
                break
            chosen += matches
        return tuple(chosen)

    def usable(self, args: LlamaArgs, env: Mapping[str, str]) -> tuple[Gpu, ...]:
        """The GPUs in llama.cpp's order, remote ones first. A silent RPC server counts as one."""
        remote: list[Gpu] = []
        for peer in peers_of(args):
            known = [gpu for gpu in self.remote if gpu.peer == peer]
            remote += known or [Gpu(0, peer, "", None, None, peer=peer)]
        return (*remote, *self.visible(env))

    def total(self, device: str) -> int:
        sizes = (gpu.total or 0 for gpu in (*self.gpus, *self.remote) if gpu.name == device)
        return sum(sizes) or self.host_total


def memory_of(gpu: Gpu) -> str:
    """The device whose memory a GPU's buffers take."""
    return gpu.name if gpu.total or gpu.peer else HOST


def read_devices() -> Devices:
    metal = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return Devices(*read_host(), read_gpus(), _processor(), metal)


def with_listed(devices: Devices, launches: Iterable[Launch]) -> Devices:
    """Add what only the binaries know: GPUs that NVML lacks, CUDA's order and RPC servers."""
    by_nvml = [gpu for gpu in devices.gpus if not gpu.is_listed]
    distinct = {(x.program, tuple(x.env.items()), peers_of(x.args)): x for x in launches}
    for (program, _, peers), launch in distinct.items():
        if not launch.info.knows("--list-devices"):
            continue
        if not by_nvml:
            devices = _with_local(devices, list_devices(program, launch.env), launch.env)
        elif len({gpu.model for gpu in by_nvml}) > 1 and not devices.cuda_order:
            every = {**launch.env, VISIBLE: ",".join(map(str, range(len(by_nvml))))}
            devices = replace(devices, cuda_order=_ordered(by_nvml, list_devices(program, every)))
        if unknown := [peer for peer in peers if all(g.peer != peer for g in devices.remote)]:
            listed = enumerate(d for d in list_devices(program, launch.env, unknown) if d.peer)
            remote = (Gpu(n, d.peer, "", d.total, d.free, peer=d.peer) for n, d in listed)
            devices = replace(devices, remote=(*devices.remote, *remote))
    return devices


def read_free(devices: Devices, launch: Launch, labels: Sequence[str]) -> dict[str, int]:
    """Free bytes by llama.cpp's label. NVML comes first, as asking a binary takes GPU memory."""
    now = {gpu.index: gpu.free if gpu.total else read_host()[1] for gpu in read_gpus()}
    free = {f"CUDA{n}": now.get(gpu.index) for n, gpu in enumerate(devices.visible(launch.env))}
    if all(free.get(label) is not None for label in labels):
        return {label: free[label] or 0 for label in labels}
    return {device.label: device.free for device in list_devices(launch.program, launch.env)}


def device_fingerprint(devices: Devices, env: Mapping[str, str]) -> str:
    """Changes when a child's hardware does, so that speeds measured on other hardware lapse.

    It goes by NVML alone, since it is needed before any binary has been asked.
    """
    by_nvml = Devices(0, 0, tuple(gpu for gpu in devices.gpus if not gpu.is_listed))
    parts = [devices.processor, *(gpu.model for gpu in by_nvml.visible(env))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _selection(variables: Iterable[str], env: Mapping[str, str]) -> list[str] | None:
    env = {**os.environ, **env}
    written = next((env[name] for name in variables if name in env), None)
    return None if written is None else [entry.strip() for entry in written.split(",")]


def _with_local(
    devices: Devices, listed: Sequence[ListedDevice], env: Mapping[str, str]
) -> Devices:
    """A GPU keeps the number that picks it, so that profiles on different ones are told apart."""
    if not listed:
        return devices
    backend = listed[0].label.rstrip("0123456789")  # a second backend lists the same GPUs again
    selectors = _SELECTORS.get(backend, ())
    picked = [int(entry) for entry in _selection(selectors, env) or () if entry.isdecimal()]
    gpus = {gpu.index: gpu for gpu in devices.gpus}
    for place, found in enumerate(d for d in listed if d.label.startswith(backend)):
        index = picked[place] if place < len(picked) else place
        gpu = Gpu(index, found.description, "", found.total, found.free, is_listed=True)
        gpus.setdefault(index, replace(gpu, in_host=bool(_INTEGRATED.search(gpu.model))))
    return replace(devices, gpus=tuple(gpus[n] for n in sorted(gpus)), selectors=selectors)


def _ordered(gpus: Sequence[Gpu], listed: Sequence[ListedDevice]) -> tuple[Gpu, ...]:
    """CUDA puts the fastest model first, and cards of one model in NVML's order, by bus id."""
    left, ordered = list(gpus), []
    for device in (device for device in listed if device.label.startswith("CUDA")):
        if gpu := next((gpu for gpu in left if gpu.model == device.description), None):
            ordered.append(left.pop(left.index(gpu)))
    return () if left else tuple(ordered)


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
