"""The machine as it is now: its memory, its swapping and its GPUs."""

import asyncio
import os
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import psutil

from draftgate.doctor.findings import Finding, gib, note, warning
from draftgate.doctor.subject import Subject
from draftgate.engine.process.binary import list_gpus
from draftgate.engine.process.devices import peers_of, silent_peers
from draftgate.memory import HOST, Budget, Devices, Footprint, estimate, read_devices, stated
from draftgate.memory.footprint import MIB, total
from draftgate.memory.nvml import read_cuda_version

SWAP_SAMPLE_SECONDS = 0.5
SWAPPING = MIB  # bytes a second; an idle system trickles less
WINDOWS_RESERVE = 1024 * MIB  # the desktop's share of a GPU comes and goes
IMAGE_CUDA = (13, 3)  # that the Dockerfile's base is built on
OLDER_IMAGE = "ghcr.io/ggml-org/llama.cpp:server-cuda"

CUDA_FIX = (
    "Check nvidia-smi. Update the driver or use a build for an older CUDA; "
    "give a container --gpus all."
)
_SHRINK = "Use a smaller -c, -ctk q8_0 -ctv q8_0 or a smaller quantization"


@dataclass(frozen=True)
class Machine:
    devices: Devices
    swap_rate: float = 0.0  # bytes a second
    is_windows: bool = False
    bandwidth: float | None = None  # GB/s, as the user states it
    cuda: tuple[int, int] | None = None  # the newest that the driver runs


def read_machine(bandwidth: float | None = None) -> Machine:
    before = _swapped()
    time.sleep(SWAP_SAMPLE_SECONDS)
    rate = (_swapped() - before) / SWAP_SAMPLE_SECONDS
    return Machine(read_devices(), rate, sys.platform == "win32", bandwidth, read_cuda_version())


def _swapped() -> int:
    swap = psutil.swap_memory()
    # macOS counts every read of a mapped file as a page-in.
    return swap.sout + (0 if sys.platform == "darwin" else swap.sin) if swap.used else 0


def check_swapping(machine: Machine) -> Iterator[Finding]:
    if machine.swap_rate >= SWAPPING:
        yield warning(
            "swapping",
            f"The system is swapping, at {machine.swap_rate / MIB:.0f} MiB/s. Weights or caches "
            "that are read back from disk make decoding many times slower.",
            "Close other programs, or lower --cache-ram, -c or the config's memory.",
        )


def check_gpu_use(subject: Subject, devices: Devices) -> Iterator[Finding]:
    layers = subject.args.value("--n-gpu-layers")
    if subject.binary is None or not subject.info.knows("--list-devices"):
        return
    if layers == "0" or subject.args.value("--device") == "none":
        if devices.visible(subject.env):
            cause = "Its flags keep the model on the CPU."
            yield note("gpu-unused", cause, "For the GPU, use -ngl 99.")
        return
    if peers_of(subject.args) or (layers is None and not devices.gpus):
        return
    sees_one, failure = list_gpus(subject.binary, subject.env)
    if sees_one:
        return
    if devices.gpus and not devices.visible(subject.env):
        why = "CUDA_VISIBLE_DEVICES hides every GPU"
        fix = "Unset it, or correct it by nvidia-smi -L."
    elif failure:
        why, fix = f'llama-server says "{failure}"', CUDA_FIX
    elif devices.gpus:
        why = f"This llama-server does not see the {devices.gpus[0].model}"
        fix = "Use a CUDA build of llama.cpp; `llama-server --list-devices` must list the GPU."
    else:
        why = f"-ngl {layers} asks for a GPU, but this llama-server sees none"
        fix = "Check the driver and use a build for your GPU; or remove -ngl if there is none."
    yield warning("gpu-unused", f"{why}, so it would serve from the CPU without a word.", fix)


def check_peers(subject: Subject) -> Iterator[Finding]:
    peers = peers_of(subject.args)
    yield from map(peer_is_down, asyncio.run(silent_peers(peers)))
    if peers:
        yield note(
            "rpc",
            "RPC has no authentication and no encryption: whoever reaches an RPC server's port "
            "can use its memory and read what is in it.",
            "Let it listen only on a private link between the boxes.",
        )


def peer_is_down(peer: str) -> Finding:
    return warning(
        "rpc-down",
        f"The RPC server {peer} does not answer, so llama-server would load without it.",
        "Start ggml-rpc-server there, with --host set to that address, or correct --rpc.",
    )


def check_driver(machine: Machine) -> Iterator[Finding]:
    if machine.cuda and machine.cuda < IMAGE_CUDA:
        have, need = (".".join(map(str, version)) for version in (machine.cuda, IMAGE_CUDA))
        # Only a container of the CUDA 13 image is at fault; a build of one's own may be older.
        is_in_it = os.environ.get("CUDA_VERSION", "").startswith(f"{need}.")
        is_spark = any(not gpu.total for gpu in machine.devices.gpus)
        fix = (
            "Update the driver, or build the image on an older server-cuda13-b<build> tag."
            if is_spark
            else f"Update the driver, or build the image with LLAMA_IMAGE={OLDER_IMAGE}."
        )
        cause = f"The driver runs CUDA up to {have}, and draftgate's Docker image needs {need}."
        yield (warning if is_in_it else note)("old-driver", cause, fix)


def footprint_of(subject: Subject, devices: Devices) -> Footprint:
    estimated = estimate(subject.args, subject.env, subject.cwd, devices, subject.info)
    return stated(subject.settings.memory, estimated)


def check_room(footprint: Footprint, budget: Budget, machine: Machine) -> Iterator[Finding]:
    """Whether one profile fits even when it runs alone."""
    free = {gpu.name: gpu.free for gpu in machine.devices.gpus if gpu.free is not None}
    for device, need in footprint.by_device().items():
        whole, needs = machine.devices.total(device), f"It needs about {gib(need)} of {device}"
        if need > whole:
            fix = f"{_SHRINK}{'' if device == HOST else ', or --n-cpu-moe or a lower -ngl'}."
            yield warning("too-large", f"{needs}, which has {gib(whole)}.", fix)
        elif device in free and need > free[device]:
            yield warning(
                "gpu-full",
                f"{needs}, but other programs hold {gib(whole - free[device])} of {gib(whole)}.",
                "Stop them (nvidia-smi lists them), unless that is this gateway running.",
            )
        elif need > (limit := budget.limits.get(device, need)):
            fix = f"Free some memory or raise the config's memory. Or: {_SHRINK.lower()}."
            yield warning("too-large", f"{needs}, and the budget there is {gib(limit)}.", fix)
        if machine.is_windows and device in free and need > free[device] - WINDOWS_RESERVE:
            yield warning(
                "windows-spill",
                f"{needs}, where {gib(free[device])} is free. Windows spills what does not fit "
                "to system memory without a word, and speed collapses.",
                'In the NVIDIA Control Panel set "CUDA - Sysmem Fallback Policy" to '
                '"Prefer No Sysmem Fallback", and leave 1 GiB free.',
            )


def check_fit(footprints: Mapping[str, Footprint], budget: Budget) -> Iterator[Finding]:
    """Which profiles, by label, can stay loaded side by side."""
    if not footprints:
        return
    each = "; ".join(f"{label} {_sizes(size.by_device())}" for label, size in footprints.items())
    sizes = f"Estimated memory: {each}. The budget is {_sizes(budget.limits)}."
    groups: list[list[str]] = []
    for label, footprint in footprints.items():
        fitting = (g for g in groups if budget.fits([footprint, *(footprints[n] for n in g)]))
        if (group := next(fitting, None)) is None:
            groups.append([label])
        else:
            group.append(label)
    if len(groups) > 1:
        has_peers = any(footprint.peers for footprint in footprints.values())
        way = "An RPC server takes one at a time." if has_peers else "A smaller -c may avoid it."
        turns = ", then ".join(map(" with ".join, groups))
        yield note(
            "memory",
            f"{sizes} They do not all fit together, and take turns: {turns}.",
            f"A switch between those costs a load, so it is made rarely. {way}",
        )
    elif not budget.excess(footprints.values()):
        together = _sizes(total(footprints.values()))
        yield note("memory", f"{sizes} All fit together, in {together}.")


def _sizes(by_device: Mapping[str, int]) -> str:
    return " + ".join(f"{gib(size)} {device}" for device, size in by_device.items()) or "nothing"
