"""A backend's memory before it has ever been loaded."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftgate.engine.args import loading
from draftgate.engine.args.drafters import MTP, PLAIN
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.speculation import read_speculation
from draftgate.engine.dialects import Dialect, dialect_of_binary
from draftgate.engine.files.gguf import Gguf, GgufError, read_gguf
from draftgate.engine.files.hub import with_cached_files
from draftgate.engine.process.binary import BinaryInfo
from draftgate.engine.process.devices import peers_of
from draftgate.memory.caches import (
    AUTO_SLOTS,
    CacheShape,
    head_layers,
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
    dialect: Dialect
    private: Counter[str] = field(default_factory=lambda: Counter({HOST: PROCESS}))
    shared: Counter[str] = field(default_factory=Counter)
    kv: Counter[str] = field(default_factory=Counter)
    weights: int = 0


def estimate(
    args: LlamaArgs,
    env: Mapping[str, str],
    cwd: Path,
    devices: Devices,
    info: BinaryInfo | None = None,
) -> Footprint:
    """Never fails. A file that is not GGUF counts by its size, and a missing one as nothing."""
    info = info or BinaryInfo()
    tally = _Tally(dialect_of_binary(info))
    args = with_cached_files(tally.dialect.with_implied(args), env)
    visible = devices.usable(args, env)
    path, drafter = args.value("--model"), args.value("--model-draft")
    model = _read(cwd / path) if path else None
    speculation = read_speculation(args, info)
    length = min(max((speculation and speculation.length) or 0, 0), 2**16)
    is_plain = not any(kind.startswith("draft-") and kind != PLAIN for kind in args.draft_kinds())
    shape = _cache_shape(args, model)
    target = Placement.of(args, visible)
    placements = [target]
    if path:
        own = replace(shape, drafted=0 if is_plain else length)
        _add_model(tally, cwd / path, args, target, own, devices, shape.slots * (1 + length))
    if drafter:
        placements.append(Placement.of(args, visible, drafter=True))
        draft_shape = replace(
            shape,
            context=max(loading.whole_number(args, "--ctx-size-draft", 0), 0) or shape.context,
            key_type=args.value("--cache-type-k-draft"),
            value_type=args.value("--cache-type-v-draft"),
        )
        _add_model(tally, cwd / drafter, args, placements[-1], draft_shape, devices, shape.slots)
    elif MTP in args.draft_kinds() and model:
        device = memory_of(target.shares[-1][0]) if target.shares else HOST
        # A built-in head has a context of its own, of one layer.
        layers = kv_by_layer(model, replace(shape, key_type=None, value_type=None))
        tally.kv[device] += max(layers, default=0)
        tally.private[device] += _compute_buffer(model, args, shape, tally.dialect, shape.slots)
    local = [gpu for gpu, _ in target.shares if not gpu.peer and loading.offloads_projector(args)]
    tally.private[memory_of(local[0]) if local else HOST] += projector_size(args, cwd)
    used = {gpu for placement in placements for gpu, _ in placement.shares}
    for gpu in used:
        tally.private[memory_of(gpu)] += 0 if gpu.peer else CUDA_CONTEXT
    if path and not loading.is_off(args, "--fit"):
        for device in set(map(memory_of, used)):
            _fit(tally, device, args, shape.context, devices, file_key(cwd / path))
    tally.private[HOST] += prompt_cache(args, tally.kv.total(), tally.weights)
    gpus = tuple(map(memory_of, devices.visible(env)))
    private = dict(tally.private + tally.kv)
    return Footprint(private, dict(+tally.shared), gpus=gpus, peers=peers_of(args))


def context_with_room(
    args: LlamaArgs,
    fitting: LlamaArgs,
    context: int,
    env: Mapping[str, str],
    cwd: Path,
    devices: Devices,
    info: BinaryInfo,
) -> int | None:
    """The `-c` at which `args` need no more than `fitting` do at `context`. None: there is none."""

    def need(of: LlamaArgs, tokens: int) -> int:
        fixed = of + LlamaArgs(["-c", str(tokens), "--fit", "off", "--cache-ram", "0"])
        sizes = estimate(fixed, env, cwd, devices, info).by_device()
        return sum(size for name, size in sizes.items() if name != HOST) or sizes[HOST]

    steps = range(CONTEXT_STEP, context, CONTEXT_STEP)
    fit = bisect_right(steps, need(fitting, context), key=lambda tokens: need(args, tokens))
    return steps[fit - 1] if fit else None


def projector_size(args: LlamaArgs, cwd: Path) -> int:
    projector = args.value("--mmproj")
    return _size(cwd / projector) if projector else 0


def file_key(path: Path) -> str:
    with suppress(OSError, ValueError, RuntimeError):
        path = path.resolve()
    return str(path).encode(errors="backslashreplace").decode()  # it is stored as JSON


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
    outputs: int,
) -> None:
    """`outputs` are the tokens of one step whose logits are needed."""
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
        skips_head = not tally.dialect.loads_an_idle_head and MTP not in args.draft_kinds()
        idle = tuple(f"blk.{layers - 1 - n}." for n in range(head_layers(model) * skips_head))
        for tensor in (tensor for tensor in model.tensors if not tensor.name.startswith(idle)):
            home = placement.of_tensor(tensor, layers)
            if home and (home.peer or not devices.metal):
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
            tally.private[device] += _compute_buffer(model, args, shape, tally.dialect, outputs)
    tally.weights += mapped + copied.total()
    tally.private += copied
    if loading.maps_weights(args):
        tally.shared[file_key(path)] = max(tally.shared[file_key(path)], mapped)
    else:
        tally.private[HOST] += mapped


def _compute_buffer(
    model: Gguf, args: LlamaArgs, shape: CacheShape, dialect: Dialect, outputs: int
) -> int:
    """One batch's widest step in 32-bit floats: the logits, or a layer beside its mask."""
    batch, width = min(shape.batch, shape.context), model.number("embedding_length")
    scores = model.number("attention.head_count") if loading.is_off(args, "--flash-attn") else 0
    feed_forward, logits = 3 * model.number("feed_forward_length"), model.vocabulary.size
    if dialect.reserves_all_logits:
        widest = max(logits, feed_forward, shape.context * (scores + 1.5))
        return int(4 * batch * (widest + 2 * width))
    if model.architecture == "dflash":  # it reserves a whole batch's, and DSpark adds to them
        outputs = batch * (1 + any("markov" in tensor.name for tensor in model.tensors))
    is_unified = loading.whole_number(args, "--parallel", 0) < 1 or args.switch("--kv-unified")
    cells = shape.context / (1 if is_unified else shape.slots)
    layer = max(feed_forward, cells * scores) + cells / 2 + 4 * width  # the mask has 16 bits
    results = shape.slots * logits  # its output buffer
    return int(4 * (max(batch * layer, min(outputs, 2 * batch) * logits) + results))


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
    if over > 0 and device != HOST and loading.fits_layers(args):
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
