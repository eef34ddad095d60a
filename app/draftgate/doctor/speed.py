"""The most tokens a second that memory bandwidth allows without speculation."""

import re
from collections import defaultdict
from collections.abc import Iterator

from draftgate.doctor.findings import Finding, note
from draftgate.doctor.subject import Subject
from draftgate.engine.files.gguf import Gguf, Tensor
from draftgate.memory import Devices
from draftgate.memory.placement import Placement

# The makers' figures in GB/s, by how a device's name ends.
_BANDWIDTH = {
    "GB10": 273,
    "RTX 5090": 1792,
    "RTX 5080": 960,
    "RTX 5070 Ti": 896,
    "RTX 5070": 672,
    "RTX 5060 Ti": 448,
    "RTX 4090": 1008,
    "RTX 4080": 717,
    "RTX 4060 Ti": 288,
    "RTX 3090 Ti": 1008,
    "RTX 3090": 936,
    "RTX 3060": 360,
    "RTX A6000": 768,
    "RTX PRO 6000 Blackwell .*Workstation Edition": 1792,
}


def _reads(model: Gguf) -> Iterator[tuple[Tensor, float]]:
    """The bytes of each tensor that one token reads."""
    experts = model.number("expert_count")
    used = model.number("expert_used_count", experts) / experts if experts else 1
    has_output = any(tensor.name == "output.weight" for tensor in model.tensors)
    for tensor in model.tensors:
        is_looked_up = "token_embd" in tensor.name and (has_output or "per_layer" in tensor.name)
        if not is_looked_up and "nextn" not in tensor.name:
            yield tensor, tensor.size * (used if "_exps" in tensor.name else 1)


def bytes_per_token(model: Gguf) -> float:
    return sum(size for _, size in _reads(model))


def check_ceiling(subject: Subject, devices: Devices, stated: float | None) -> Iterator[Finding]:
    """`stated` is the user's own figure in GB/s."""
    if subject.target is None or subject.args.drafts():
        return
    if not (size := bytes_per_token(subject.target) / 1e9):
        return
    reads = f"Each token reads {size:.3g} GB of weights"
    seconds = size / stated if stated else _seconds_on_gpus(subject, subject.target, devices)
    if not seconds:
        cause = f"{reads}, so each 100 GB/s of memory bandwidth allows {100 / size:.1f} tok/s."
        yield note("bandwidth", cause, "Pass --bandwidth GB/S for this machine's ceiling.")
        return
    yield note(
        "bandwidth",
        f"{reads}. With a memory bandwidth of {size / seconds:.0f} GB/s, decoding cannot pass "
        f"{1 / seconds:.1f} tok/s without speculation.",
        "To go faster, use speculation, a smaller quantization or a mixture-of-experts model.",
    )


def _seconds_on_gpus(subject: Subject, model: Gguf, devices: Devices) -> float | None:
    """None where part of the model is in memory of unknown speed."""
    placement = Placement.of(subject.args, devices.usable(subject.args, subject.env))
    layers = model.number("block_count")
    seconds: dict[int, float] = defaultdict(float)
    for tensor, size in _reads(model):
        gpu = placement.of_tensor(tensor, layers)
        if "token_embd" in tensor.name:  # it is read whole only where it doubles as the output
            gpu = placement.of_layer(layers, layers)
        # A GPU with no memory of its own shares the host's, and its speed.
        gpu = gpu or next((gpu for gpu in devices.gpus if not gpu.total), None)
        known = (v for name, v in _BANDWIDTH.items() if gpu and re.search(f"{name}$", gpu.model))
        if gpu is None or (bandwidth := next(known, None)) is None:
            return None
        seconds[gpu.index] += size / 1e9 / bandwidth
    at_once = subject.args.value("--split-mode") in ("row", "tensor")
    return max(seconds.values()) if at_once else sum(seconds.values())
