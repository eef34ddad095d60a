"""A backend's memory before it has ever been loaded."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftgate.engine.args import loading
from draftgate.engine.args.drafters import MTP
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.speculation import read_speculation
from draftgate.engine.files.gguf import Gguf, GgufError, read_gguf
from draftgate.engine.files.hub import with_cached_files
from draftgate.engine.process.binary import BinaryInfo
from draftgate.memory.caches import (
    AUTO_SLOTS,
    CacheShape,
    kv_by_layer,
    layer_count,
    prompt_cache,
)
from draftgate.memory.devices import Devices, memory_of
from draftgate.memory.footprint import HOST, MIB, Footprint
from draftgate.memory.placement import Placement, is_repacked

PROCESS = 64 * MIB  # the server's heap and tokenizer
CUDA_CONTEXT = 512 * MIB  # on each GPU; the log does not show it
FIT_CONTEXT = 4096
CONTEXT_STEP = 1024


@dataclass(slots=True)
class _Tally:
    private: Counter[str] = field(default_factory=lambda: Counter({HOST: PROCESS}))
    shared: Counter[str] = field(default_factory=Counter)
    kv: Counter[str] = field(default_factory=Counter)
    weights: int = 0


def estimate(args: LlamaArgs, env: Mapping[str, str], cwd: Path, devices: Devices) -> Footprint:
    """Never fails. A file that is not GGUF counts by its size, and a missing one as nothing."""
    visible, args = devices.visible(env), with_cached_files(args, env)
    tally = _Tally()
    path, drafter = args.value("--model"), args.value("--model-draft")
    model = _read(cwd / path) if path else None
    shape = _cache_shape(args, model)
    target = Placement.of(args, visible)
    placements = [target]
    if path:
        _add_model(tally, cwd / path, args, target, shape, devices)
    if drafter:
        placements.append(Placement.of(args, visible, drafter=True))
        draft_shape = replace(
            shape,
            context=max(loading.whole_number(args, "--ctx-size-draft", 0), 0) or shape.context,
            key_type=args.value("--cache-type-k-draft"),
            value_type=args.value("--cache-type-v-draft"),
        )
        _add_model(tally, cwd / drafter, args, placements[-1], draft_shape, devices)
    elif MTP in args.draft_kinds() and model:
        device = memory_of(target.shares[-1][0]) if target.shares else HOST
        tally.private[device] += _head(model, args, shape)
    on_gpu = target.shares and loading.offloads_projector(args)
    tally.private[memory_of(target.shares[0][0]) if on_gpu else HOST] += projector_size(args, cwd)
    used = {gpu for placement in placements for gpu, _ in placement.shares}
    for gpu in used:
        tally.private[memory_of(gpu)] += CUDA_CONTEXT
    if path and not loading.is_off(args, "--fit"):
        for device in set(map(memory_of, used)):
            _fit(tally, device, args, shape.context, devices, file_key(cwd / path))
    tally.private[HOST] += prompt_cache(args, tally.kv.total(), tally.weights)
    gpus = tuple(map(memory_of, visible))
    return Footprint(dict(tally.private + tally.kv), dict(+tally.shared), gpus=gpus)


def context_with_room(
    args: LlamaArgs,
    fitting: LlamaArgs,
    context: int,
    env: Mapping[str, str],
    cwd: Path,
    devices: Devices,
) -> int | None:
    """The `-c` at which `args` need no more than `fitting` do at `context`. None: there is none."""

    def need(of: LlamaArgs, tokens: int) -> int:
        fixed = of + LlamaArgs(["-c", str(tokens), "--fit", "off", "--cache-ram", "0"])
        sizes = estimate(fixed, env, cwd, devices).by_device()
        return sum(size for name, size in sizes.items() if name != HOST) or sizes[HOST]

    steps = range(CONTEXT_STEP, context, CONTEXT_STEP)
    fit = bisect_right(steps, need(fitting, context), key=lambda tokens: need(args, tokens))
    return steps[fit - 1] if fit else None


def projector_size(args: LlamaArgs, cwd: Path) -> int:
    projector = args.value("--mmproj")
    return _size(cwd / projector) if projector else 0


def file_key(path: Path) -> str:
    try:
        return str(path.resolve())
    except (OSError, ValueError, RuntimeError):
        return str(path)


def _cache_shape(args: LlamaArgs, model: Gguf | None) -> CacheShape:
    trained = model.number("context_length") if model else 0
    return CacheShape(
        context=max(loading.whole_number(args, "--ctx-size", 0), 0) or trained or FIT_CONTEXT,
        slots=max(loading.whole_number(args, "--parallel", 0), 0) or AUTO_SLOTS,
        key_type=args.value("--cache-type-k"),
        value_type=args.value("--cache-type-v"),
        full_window=args.has("--swa-full"),
        batch=max(loading.whole_number(args, "--ubatch-size", 512), 1),
    )


def _add_model(
    tally: _Tally,
    path: Path,
    args: LlamaArgs,
    placement: Placement,
    shape: CacheShape,
    devices: Devices,
) -> None:
    model = _read(path)
    mapped, copied = 0, Counter[str]()
    if model is None:
        size = _size(path)
        for gpu, share in placement.shares:
            copied[memory_of(gpu)] += int(size * share)
        mapped = 0 if placement.shares else size
    else:
        layers = layer_count(model)
        repacks = loading.repacks_weights(args) and not devices.metal and not placement.shares
        for tensor in model.tensors:
            if home := placement.of_tensor(tensor, layers):
                copied[memory_of(home)] += tensor.size
            elif repacks and is_repacked(tensor):
                copied[HOST] += tensor.size
            else:
                mapped += tensor.size
        sizes = {tensor.name: tensor.size for tensor in model.tensors}
        last = placement.of_layer(layers, layers)
        if last and "output.weight" not in sizes:  # the embeddings double as the output
            copied[memory_of(last)] += sizes.get("token_embd.weight", 0)
        for layer, size in enumerate(kv_by_layer(model, shape)):
            home = placement.of_layer(layer, layers) if loading.offloads_cache(args) else None
            tally.kv[memory_of(home) if home else HOST] += size
        for device in [memory_of(gpu) for gpu, _ in placement.shares] or [HOST]:
            tally.private[device] += _compute_buffer(model, args, shape)
    tally.weights += mapped + copied.total()
    tally.private += copied
    if loading.maps_weights(args):
        tally.shared[file_key(path)] = max(tally.shared[file_key(path)], mapped)
    else:
        tally.private[HOST] += mapped


def _head(model: Gguf, args: LlamaArgs, shape: CacheShape) -> int:
    """A built-in MTP head has a context of one layer, and keeps a recurrent state a draft token."""
    drafted = read_speculation(args, BinaryInfo())
    states = sum(kv_by_layer(model, replace(shape, context=0))) // shape.slots
    layer = max(kv_by_layer(model, replace(shape, key_type=None, value_type=None)), default=0)
    return (
        layer + _compute_buffer(model, args, shape) + states * ((drafted and drafted.length) or 0)
    )


def _compute_buffer(model: Gguf, args: LlamaArgs, shape: CacheShape) -> int:
    """One batch's widest step in 32-bit floats: the logits, the feed-forward or the attention."""
    width = model.number("embedding_length")
    scores = model.number("attention.head_count") if loading.is_off(args, "--flash-attn") else 0
    widest = max(
        model.vocabulary.size,
        3 * model.number("feed_forward_length"),
        shape.context * (scores + 1.5),
    )
    return int(4 * min(shape.batch, shape.context) * (widest + 2 * width))


def _fit(
    tally: _Tally, device: str, args: LlamaArgs, context: int, devices: Devices, key: str
) -> None:
    """`--fit` fills a GPU to its margin: it cuts an unset context, then moves layers off."""
    margin = max(loading.whole_number(args, "--fit-target", 1024), 0) * MIB
    over = tally.private[device] + tally.kv[device] - max(devices.total(device) - margin, 0)
    if over > 0 and not args.has("--ctx-size"):
        least = min(loading.whole_number(args, "--fit-ctx", FIT_CONTEXT) / context, 1)
        cut = min(over, int(tally.kv[device] * (1 - max(least, 0))))
        tally.kv[device] -= cut
        over -= cut
    if over > 0 and device != HOST and loading.whole_number(args, "--gpu-layers", -1) < 0:
        moved = min(over, tally.private[device])
        tally.private[device] -= moved
        if loading.maps_weights(args):
            tally.shared[key] += moved
        else:
            tally.private[HOST] += moved


def _read(path: Path) -> Gguf | None:
    try:
        return read_gguf(path)
    except GgufError:
        return None


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0
