"""The buffers that llama-server reports as it loads."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

_SIZE = r"size += +([0-9]{1,12}(?:\.[0-9]+)?) ([MG])iB"
_BUFFER = re.compile(rf"(?:(\w+): +)?\b(\w+) +(model|KV|RS|compute|output|LoRA) buffer {_SIZE}")
_IK_WEIGHTS = re.compile(rf"llm_load_tensors: +(\w+) buffer {_SIZE}")
_WEIGHTS = re.compile(rf"file {_SIZE}")
_GPU_BUFFER = re.compile(r"(?:CUDA|Vulkan|ROCm|SYCL)([0-9]+)(?:_Split)?")
_FILE = re.compile(r"loaded meta data with .*? tensors from (.+) \(version")
_LONGEST_LINE = 4096


@dataclass(slots=True)
class LoadedModel:
    """Sizes by llama.cpp's name of a buffer type, such as `CUDA0` or `CPU_Mapped`."""

    path: str | None = None
    file_size: int | None = None
    weights: Counter[str] = field(default_factory=Counter)
    kv: Counter[str] = field(default_factory=Counter)
    # A context reserves its working buffers more than once, so the last figure stands.
    working: dict[tuple[int, str, str, str], int] = field(default_factory=dict)

    def copied(self) -> Counter[str]:
        """The weights that are not read where they lie in the file."""
        return Counter({n: size for n, size in self.weights.items() if not n.endswith("_Mapped")})

    def scratch(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for (*_, buffer), size in self.working.items():
            sizes[buffer] += size
        return sizes


def gpu_number(buffer: str) -> int | None:
    """Among the GPUs that the process sees. None for a buffer in the host's memory."""
    return int(found[1]) if (found := _GPU_BUFFER.fullmatch(buffer)) else None


def loaded_models(lines: Iterable[str]) -> list[LoadedModel]:
    """The target, then any drafter. The trial loads of `--fit` allocate no weights."""
    models = [LoadedModel()]
    context = 0
    for line in lines:
        line = line[:_LONGEST_LINE]
        if found := _FILE.search(line):
            models.append(LoadedModel(found[1]))
        elif found := _WEIGHTS.search(line):
            _loading(models).file_size = _bytes(found[1], found[2])
        elif found := _IK_WEIGHTS.search(line):
            buffer = "CPU_Mapped" if found[1] == "CPU" else found[1]
            _loading(models).weights[buffer] += _bytes(found[2], found[3])
        elif " buffer size" in line and (found := _BUFFER.search(line)):
            printer, buffer, kind = found[1] or "", found[2], found[3]
            size = _bytes(found[4], found[5])
            if kind == "model":
                _loading(models).weights[buffer] += size
            elif kind in ("KV", "RS"):
                models[-1].kv[buffer] += size
            else:
                context += kind != "compute"
                models[-1].working[context, printer, kind, buffer] = size
    return [model for model in models if model.weights.total()]


def _loading(models: list[LoadedModel]) -> LoadedModel:
    """Weights that follow a context's buffers are the next model's."""
    if models[-1].kv or models[-1].working:
        models.append(LoadedModel())
    return models[-1]


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * 2 ** (20 if unit == "M" else 30))
