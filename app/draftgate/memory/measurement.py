"""A running backend's memory, from its log and from the system."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from draftgate.engine.args import loading
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.process.buffers import LoadedModel, loaded_models, on_devices
from draftgate.engine.process.devices import REMOTE, family_of
from draftgate.memory import nvml
from draftgate.memory.caches import prompt_cache
from draftgate.memory.devices import memory_of
from draftgate.memory.estimates import CUDA_CONTEXT, PROCESS, file_key, projector_size
from draftgate.memory.footprint import HOST, Footprint


def measure(pid: int, log_lines: Iterable[str], args: LlamaArgs, estimated: Footprint) -> Footprint:
    """What a loaded backend needs. `log_lines` are those of its load, from the first on.

    The log knows of buffers that are not yet touched, and the system of what the log leaves
    out. Measuring again later takes in a prompt cache that has outgrown its share.
    """
    if estimated.source == "stated":
        return estimated
    family = family_of(pid)
    on_gpus = _gpu_bytes(family)
    models = loaded_models(log_lines)
    if not models:
        seen = on_gpus + Counter({HOST: _private_bytes(family)})
        return replace(estimated, private=dict(Counter(estimated.private) | seen))
    in_ram, logged, shared = _from_log(models, args, _cwd(family), estimated.gpus)
    kv = sum(model.kv.total() for model in models)
    weights = sum(model.weights.total() for model in models)
    in_ram = max(in_ram + PROCESS + prompt_cache(args, kv, weights), _private_bytes(family))
    if on_gpus:  # the driver's figures are exact
        logged = on_gpus + Counter({n: size for n, size in logged.items() if n.startswith(REMOTE)})
    private = dict(logged + Counter({HOST: in_ram}))
    return replace(estimated, private=private, shared=shared, source="measured")


def usage(pid: int) -> dict[str, int]:
    """Bytes in use now, mapped weights included. A GPU with no figure by process is left out."""
    family = family_of(pid)
    resident = 0
    for process in family:
        with suppress(psutil.Error, OSError):
            resident += process.memory_info().rss
    return dict(_gpu_bytes(family) + Counter({HOST: resident}))


def is_released(pid: int) -> bool:
    """Whether the process has ended and the driver has taken back its memory."""
    with suppress(psutil.Error, OSError):
        if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            return False
    return pid not in nvml.read_processes()


def _from_log(
    models: Sequence[LoadedModel], args: LlamaArgs, cwd: Path, gpus: Sequence[str]
) -> tuple[int, Counter[str], dict[str, int]]:
    """Bytes of the CPU's buffers, of the GPUs' by device, and of mapped files."""
    buffers: Counter[str] = Counter()
    shared: Counter[str] = Counter()
    named = [args.value("--model"), args.value("--model-draft")]
    for index, model in enumerate(models):
        copied = model.copied()
        mapped = model.weights.total() - copied.total()
        if model.file_size:  # a mapping spans tensors that were copied out and are not read again
            mapped = min(mapped, max(model.file_size - copied.total(), 0))
        if (path := model.path or named[min(index, 1)]) and loading.maps_weights(args):
            shared |= Counter({file_key(cwd / path): mapped})
        else:
            copied["CPU"] += mapped
        buffers += copied + model.kv + model.scratch()
    sizes = on_devices(buffers)
    local = [device for device in sizes if not device.startswith(REMOTE)]
    in_ram, projector = buffers.total() - sizes.total(), projector_size(args, cwd)
    if local and args.switch("--mmproj-offload", default=True):
        sizes[min(local)] += projector
    else:
        in_ram += projector
    by_bus = {gpu.bus_id: memory_of(gpu) for gpu in (nvml.read_gpus() if local else ())}
    on_gpus = Counter({device: size for device, size in sizes.items() if device not in local})
    for device in local:
        number = int(found[0]) if (found := re.search(r"[0-9]{1,3}$", device)) else 0
        by_number = gpus[number] if number < len(gpus) else HOST
        bus_id = next((m.bus_ids[device] for m in models if device in m.bus_ids), "unknown")
        on_gpus[by_bus.get(bus_id.lower(), by_number)] += sizes[device] + CUDA_CONTEXT
    return in_ram, on_gpus, dict(shared)


def _cwd(family: Sequence[psutil.Process]) -> Path:
    with suppress(psutil.Error, OSError, IndexError):
        return Path(family[0].cwd())
    return Path()


def _private_bytes(family: Sequence[psutil.Process]) -> int:
    """Resident memory that no file backs, where the system tells it apart (Linux)."""
    size = 0
    for process in family:
        with suppress(psutil.Error, OSError):
            memory = process.memory_info()
            size += memory.rss - getattr(memory, "shared", memory.rss)
    return size


def _gpu_bytes(family: Sequence[psutil.Process]) -> Counter[str]:
    """Empty on Windows, and in a container, where the driver knows other pids."""
    sizes: Counter[str] = Counter()
    listed = nvml.read_processes()
    ours = [listed[process.pid] for process in family if process.pid in listed]
    for gpu in nvml.read_gpus() if ours else ():
        sizes[memory_of(gpu)] += sum(figures.get(gpu.index) or 0 for figures in ours)
    return +sizes
