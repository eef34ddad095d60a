"""The buffers that llama-server reports as it loads, and the devices that hold them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from draftgate.engine.process.devices import REMOTE, is_remote, listed_devices

_SIZE = r"size += +([0-9]{1,12}(?:\.[0-9]+)?) ([MG])iB"
_NAME = r"\w+(?:\[\S+\]|\(\S*\))?"
_KINDS = r"model|KV|RS|compute|output|LoRA|DSV4 \w+ state"
_BUFFER = re.compile(rf"(?:(\w+): +)?\b({_NAME}) +({_KINDS}) buffer {_SIZE}")
_IK_WEIGHTS = re.compile(rf"llm_load_tensors: +({_NAME}) buffer {_SIZE}")
_WEIGHTS = re.compile(rf"file {_SIZE}")
_FILE = re.compile(r"loaded meta data with .*? tensors from (.+) \(version")
_UNUSED = re.compile(r"model has unused tensor \S+ \(size = (\d{1,15}) bytes\)")
_OFFLOADED = re.compile(r"offloaded (\d{1,9})/(\d{1,9}) layers to GPU")
_USING = re.compile(r"using device (\w+) \((.*)\) \((.*)\) - (\d{1,9}) MiB free")
_SPLIT_OVER = re.compile(r": - device \d+: (\w+)")
_FITTED = re.compile(r": +\d+ layers(?: \( *(\d{1,9}) overflowing\))?, +\d+ MiB used")
_ON_THE_HOST = re.compile(r"(CPU|AMX|BLAS).*|.*_Host")
_LONGEST_LINE = 4096


@dataclass(slots=True)
class LoadedModel:
    """Sizes by llama.cpp's name of a buffer type, such as `CUDA0` or `CPU_Mapped`."""

    path: str | None = None
    file_size: int | None = None
    unused: int = 0  # bytes that it left in the file, such as those of an idle MTP head
    layers: tuple[int, int] = (0, 0)  # offloaded, and in all
    has_experts_on_cpu: bool = False  # as `--fit` decided
    # By `device_of`: bytes that were free before the load, and a PCI address where it has one.
    free: dict[str, int] = field(default_factory=dict)
    bus_ids: dict[str, str] = field(default_factory=dict)
    weights: Counter[str] = field(default_factory=Counter)
    kv: Counter[str] = field(default_factory=Counter)
    # A context reserves its working buffers more than once, so the last figure stands.
    working: dict[tuple[int, str, str, str], int] = field(default_factory=dict)

    @property
    def is_partly_on_cpu(self) -> bool:
        """False with no device at all, where the log's count of offloaded layers means nothing."""
        has_a_device = bool(self.free or on_devices(self.weights))
        return has_a_device and (self.layers[0] < self.layers[1] or self.has_experts_on_cpu)

    def copied(self) -> Counter[str]:
        """The weights that are not read where they lie in the file."""
        return Counter({n: size for n, size in self.weights.items() if not n.endswith("_Mapped")})

    def scratch(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for (*_, buffer), size in self.working.items():
            sizes[buffer] += size
        return sizes


def device_of(buffer: str) -> str | None:
    """Such as `CUDA0`, or `rpc:HOST:PORT` for all of one RPC server. None: the host's memory."""
    if _ON_THE_HOST.fullmatch(buffer):
        return None
    if is_remote(buffer):
        return REMOTE + buffer.partition("[")[2].removesuffix("]")
    return buffer.partition("_")[0]


def on_devices(buffers: Mapping[str, int]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for buffer, size in buffers.items():
        if device := device_of(buffer):
            sizes[device] += size
    return +sizes


def device_lines(lines: Iterable[str]) -> list[str]:
    """What a load says of its devices and buffers. The trial loads of `--fit` are left out."""
    loads: list[list[str]] = [[]]
    for line in lines:
        if _FILE.search(line):
            loads.append([])
        elif any(form.search(line) for form in (_USING, _OFFLOADED, _BUFFER, _IK_WEIGHTS)):
            loads[-1].append(" ".join(line.split()))
    return [line for load in loads if loaded_models(load) for line in dict.fromkeys(load)]


def loaded_models(lines: Iterable[str]) -> list[LoadedModel]:
    """The target, then any drafter. The trial loads of `--fit` allocate no weights."""
    return [model for model in _loads(lines) if model.weights.total()]


def free_at_start(lines: Iterable[str]) -> dict[str, int]:
    """The bytes that were free on each device. Even a load that failed logs them."""
    return next((model.free for model in _loads(lines) if model.free), {})


def _loads(lines: Iterable[str]) -> list[LoadedModel]:
    lines = [line[:_LONGEST_LINE] for line in lines]
    peers = {d.label: f"{d.label}[{d.peer}]" for d in listed_devices(lines) if d.peer}
    models = [LoadedModel()]
    split_over: list[str] = []
    context, overflows = 0, False
    for line in lines:
        if found := _FILE.search(line):
            models.append(LoadedModel(found[1], has_experts_on_cpu=overflows))
            split_over = []
        elif found := _FITTED.search(line):  # the last device's line comes last
            overflows = bool(int(found[1] or 0))
        elif found := _WEIGHTS.search(line):
            _loading(models).file_size = _bytes(found[1], found[2])
        elif found := _UNUSED.search(line):
            _loading(models).unused += int(found[1])
        elif found := _OFFLOADED.search(line):
            _loading(models).layers = int(found[1]), int(found[2])
        elif found := _SPLIT_OVER.search(line):
            split_over.append(peers.get(found[1], found[1]))
        elif found := _USING.search(line):
            model = _loading(models)
            device = REMOTE + found[2] if is_remote(found[1]) else found[1]
            model.free[device] = model.free.get(device, 0) + (int(found[4]) << 20)
            model.bus_ids[device] = found[3]
        elif found := _IK_WEIGHTS.search(line):
            buffer = "CPU_Mapped" if found[1] == "CPU" else found[1]
            _loading(models).weights[buffer] += _bytes(found[2], found[3])
        elif " buffer size" in line and (found := _BUFFER.search(line)):
            printer, kind, size = found[1] or "", found[3], _bytes(found[4], found[5])
            context += kind in ("output", "LoRA")
            # With `-sm tensor` one line stands for a buffer of that size on each device.
            for buffer in split_over if found[2].startswith("Meta(") else [found[2]]:
                if kind == "model":
                    _loading(models).weights[buffer] += size
                elif kind in ("compute", "output", "LoRA"):
                    models[-1].working[context, printer, kind, buffer] = size
                else:
                    models[-1].kv[buffer] += size
    return models


def _loading(models: list[LoadedModel]) -> LoadedModel:
    """Weights that follow a context's buffers are the next model's."""
    if models[-1].kv or models[-1].working:
        models.append(LoadedModel())
    return models[-1]


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * 2 ** (20 if unit == "M" else 30))
