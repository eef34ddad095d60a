"""Where llama-server puts a model's layers and tensors."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.loading import whole_number
from draftgate.engine.files.gguf import Tensor
from draftgate.engine.process.devices import is_remote
from draftgate.memory.nvml import Gpu

_LAYER = re.compile(r"blk\.([0-9]{1,6})\.")
_REPACKED = {"q4_0", "q4_k", "q2_k", "iq4_nl", "mxfp4"}
if platform.machine().lower() in ("arm64", "aarch64"):
    _REPACKED |= {"q5_k", "q6_k", "q8_0"}


@dataclass(frozen=True, slots=True)
class Placement:
    shares: Sequence[tuple[Gpu, float]]  # empty: all on the CPU
    gpu_layers: int | None  # None: all
    cpu_expert_layers: int
    cpu_patterns: Sequence[re.Pattern[str]]

    @classmethod
    def of(cls, args: LlamaArgs, visible: Sequence[Gpu], *, drafter: bool = False) -> "Placement":
        suffix = "-draft" if drafter else ""
        gpus = list(visible)
        if named := args.value(f"--device{suffix}"):  # a drafter does not follow `--device`
            gpus = []
            for label, number in re.findall(r"([A-Za-z]+)([0-9]{1,3})\b", named):
                gpus += [g for g in visible if bool(g.peer) == is_remote(label)][int(number) :][:1]
        if args.value("--split-mode") == "none":
            gpus = gpus[whole_number(args, "--main-gpu") :][:1]
        split = re.findall(r"[0-9]{0,9}\.?[0-9]{1,9}", args.value("--tensor-split") or "")
        weights = [float(share) for share in split[: len(gpus)]]
        if not sum(weights):
            weights = [float(gpu.total or 1) for gpu in gpus]
            weights = weights if all(gpu.total for gpu in gpus) else [1.0] * len(gpus)
        layers = whole_number(args, f"--gpu-layers{suffix}", -1, least=-1)
        experts = whole_number(args, f"--n-cpu-moe{suffix}")
        return cls(
            [(g, w / sum(weights)) for g, w in zip(gpus, weights, strict=False) if w and layers],
            layers if layers >= 0 else None,
            2**31 if args.has(f"--cpu-moe{suffix}") else experts,
            _cpu_patterns(args.values(f"--override-tensor{suffix}")),
        )

    def of_layer(self, layer: int, layers: int) -> Gpu | None:
        """The GPUs take the last layers. The output counts as one more, numbered `layers`."""
        offloaded = layers + 1 if self.gpu_layers is None else min(self.gpu_layers, layers + 1)
        position = min(layer, layers) - (layers + 1 - offloaded)
        if position < 0 or not self.shares:
            return None
        edges = accumulate(share for _, share in self.shares)
        passed = sum(position / offloaded >= edge for edge in edges)
        return self.shares[min(passed, len(self.shares) - 1)][0]

    def of_tensor(self, tensor: Tensor, layers: int) -> Gpu | None:
        if "token_embd" in tensor.name or any(p.search(tensor.name) for p in self.cpu_patterns):
            return None
        layer = int(found[1]) if (found := _LAYER.match(tensor.name)) else layers
        if "_exps" in tensor.name and layer < self.cpu_expert_layers:
            return None
        return self.of_layer(layer, layers)


def is_repacked(tensor: Tensor) -> bool:
    """Whether the CPU backend keeps its own rearranged copy, in place of the mapped file's."""
    return tensor.type in _REPACKED and len(tensor.shape) > 1 and "token_embd" not in tensor.name


def _cpu_patterns(overrides: Sequence[str]) -> list[re.Pattern[str]]:
    patterns = []
    for override in ",".join(overrides).split(","):
        pattern, _, buffer = override.rpartition("=")
        if buffer.upper() == "CPU":
            with suppress(re.error, OverflowError):
                patterns.append(re.compile(pattern))
    return patterns
