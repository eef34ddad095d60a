"""A backend's memory before it has ever been loaded."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from draftgate.engine.args.drafters import MTP, PLAIN
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.loading import fits_layers, is_off, maps_weights, whole_number
from draftgate.engine.args.speculation import read_speculation
from draftgate.engine.dialects import Dialect, dialect_of_binary
from draftgate.engine.files.gguf import Gguf, try_gguf
from draftgate.engine.files.hub import with_cached_files
from draftgate.engine.process.binary import BinaryInfo
from draftgate.engine.process.devices import peers_of
from draftgate.memory import caches
from draftgate.memory.caches import CacheShape
from draftgate.memory.devices import Devices, memory_of
from draftgate.memory.footprint import HOST, MIB, Footprint
from draftgate.memory.placement import Placement, is_repacked

PROCESS = 64 * MIB  # the server's heap and tokenizer
CUDA_CONTEXT = 512 * MIB  # on each GPU; the log does not show it
FIT_CONTEXT = 4096
CONTEXT_STEP = 1024


def estimate(
    args: LlamaArgs,
    env: Mapping[str, str],
    cwd: Path,
    devices: Devices,
    info: BinaryInfo | None = None,
) -> Footprint:
    """Never fails. A file that is not GGUF counts by its size, and a missing one as nothing."""
    info = info or BinaryInfo()
    dialect = dialect_of_binary(info)
    args = with_cached_files(dialect.with_implied(args), env)
    tally, visible = _Tally(args, dialect, devices), devices.usable(args, env)
    path, drafter = args.value("--model"), args.value("--model-draft")
    model = try_gguf(cwd / path) if path else None
    speculation = read_speculation(args, info)
    length = min(max((speculation and speculation.length) or 0, 0), 2**16)
    is_plain = not any(kind.startswith("draft-") and kind != PLAIN for kind in args.draft_kinds())
    shape = _cache_shape(args, model)
    target = Placement.of(args, visible)
    used = {gpu for gpu, _ in target.shares}
    if path:
        own = replace(shape, drafted=0 if is_plain else length)
        tally.add_model(cwd / path, target, own, shape.slots * (1 + length))
    if drafter:
        placement = Placement.of(args, visible, drafter=True)
        used |= {gpu for gpu, _ in placement.shares}
        draft_shape = replace(
            shape,
            context=whole_number(args, "--ctx-size-draft") or shape.context,
            key_type=args.value("--cache-type-k-draft"),
            value_type=args.value("--cache-type-v-draft"),
        )
        tally.add_model(cwd / drafter, placement, draft_shape, shape.slots)
    elif MTP in args.draft_kinds() and model:
        device = memory_of(target.shares[-1][0]) if target.shares else HOST
        # A built-in head has a context of its own, of one layer.
        layers = caches.kv_by_layer(model, replace(shape, key_type=None, value_type=None))
        tally.kv[device] += max(layers, default=0)
        tally.private[device] += tally.compute_buffer(model, shape, shape.slots)
    local = [gpu for gpu, _ in target.shares if not gpu.peer]
    is_offloaded = local and args.switch("--mmproj-offload", default=True)
    tally.private[memory_of(local[0]) if is_offloaded else HOST] += projector_size(args, cwd)
    for gpu in used:
        tally.private[memory_of(gpu)] += 0 if gpu.peer else CUDA_CONTEXT
    if path and not is_off(args, "--fit"):
        for device in set(map(memory_of, used)):
            tally.fit(device, shape.context, cwd / path)
    tally.private[HOST] += caches.prompt_cache(args, tally.kv.total(), tally.weights)
    gpus = tuple(map(memory_of, devices.visible(env)))
    private = dict(tally.private + tally.kv)
    return Footprint(private, dict(+tally.shared), gpus=gpus, peers=peers_of(args))


def context_with_room(
    launch: Launch, fitting: LlamaArgs, context: int, devices: Devices
) -> int | None:
    """The largest `-c`, if any, at which `launch` needs no more than `fitting` at `context`."""

    def need(args: LlamaArgs, tokens: int) -> int:
        fixed = args + LlamaArgs(["-c", str(tokens), "--fit", "off", "--cache-ram", "0"])
        sizes = estimate(fixed, launch.env, launch.cwd, devices, launch.info).by_device()
        return sum(size for name, size in sizes.items() if name != HOST) or sizes[HOST]

    steps = range(CONTEXT_STEP, context, CONTEXT_STEP)
    fit = bisect_right(steps, need(fitting, context), key=partial(need, launch.args))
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
        context=whole_number(args, "--ctx-size") or trained or FIT_CONTEXT,
        slots=whole_number(args, "--parallel") or caches.AUTO_SLOTS,
        key_type=args.value("--cache-type-k"),
        value_type=args.value("--cache-type-v"),
        full_window=args.has("--swa-full"),
        batch=whole_number(args, "--ubatch-size", 512, least=1),
    )


class _Tally:
    """Adds up one process's bytes, by device."""

    def __init__(self, args: LlamaArgs, dialect: Dialect, devices: Devices) -> None:
        self._args, self._dialect, self._devices = args, dialect, devices
        self.private = Counter({HOST: PROCESS})
        self.shared = Counter[str]()  # by mapped file
        self.kv = Counter[str]()
        self.weights = 0

    def add_model(self, path: Path, placement: Placement, shape: CacheShape, outputs: int) -> None:
        """`outputs` are the tokens of one step whose logits are needed."""
        if model := try_gguf(path):
            mapped, copied = self._place_weights(model, placement)
            offloads = self._args.switch("--kv-offload", default=True)
            for layer, size in enumerate(caches.kv_by_layer(model, shape)):
                home = placement.of_layer(layer, caches.layer_count(model)) if offloads else None
                self.kv[memory_of(home) if home else HOST] += size
            for device in [memory_of(gpu) for gpu, _ in placement.shares] or [HOST]:
                self.private[device] += self.compute_buffer(model, shape, outputs)
        else:
            mapped, copied = 0 if placement.shares else _size(path), Counter()
            for gpu, share in placement.shares:
                copied[memory_of(gpu)] += int(_size(path) * share)
        self.weights += mapped + copied.total()
        self.private += copied
        if maps_weights(self._args):
            self.shared |= Counter({file_key(path): mapped})
        else:
            self.private[HOST] += mapped

    def _place_weights(self, model: Gguf, placement: Placement) -> tuple[int, Counter[str]]:
        """The bytes that are read where they lie in the file, and those copied to each device."""
        args, metal, layers = self._args, self._devices.metal, caches.layer_count(model)
        repacks = args.switch("--repack", default=True) and not metal and not placement.shares
        skips_head = not self._dialect.loads_an_idle_head and MTP not in args.draft_kinds()
        idle_layers = caches.head_layers(model) if skips_head else 0
        idle = tuple(f"blk.{layers - 1 - n}." for n in range(idle_layers))
        mapped, copied = 0, Counter[str]()
        for tensor in (tensor for tensor in model.tensors if not tensor.name.startswith(idle)):
            home = placement.of_tensor(tensor, layers)
            if home and (home.peer or not metal):
                copied[memory_of(home)] += tensor.size
            elif repacks and is_repacked(tensor):
                copied[HOST] += tensor.size
            else:
                mapped += tensor.size
        sizes = {tensor.name: tensor.size for tensor in model.tensors}
        last = placement.of_layer(layers, layers)
        if last and "output.weight" not in sizes:  # the embeddings double as the output
            copied[memory_of(last)] += sizes.get("token_embd.weight", 0)
        return mapped, copied

    def compute_buffer(self, model: Gguf, shape: CacheShape, outputs: int) -> int:
        """One batch's widest step in 32-bit floats: the logits, or a layer beside its mask."""
        batch, width = min(shape.batch, shape.context), model.number("embedding_length")
        scores = model.number("attention.head_count") if is_off(self._args, "--flash-attn") else 0
        feed_forward, logits = 3 * model.number("feed_forward_length"), model.vocabulary.size
        if self._dialect.reserves_all_logits:
            widest = max(logits, feed_forward, shape.context * (scores + 1.5))
            return int(4 * batch * (widest + 2 * width))
        if model.architecture == "dflash":  # it reserves a whole batch's, and DSpark adds to them
            outputs = batch * (1 + any("markov" in tensor.name for tensor in model.tensors))
        is_unified = not whole_number(self._args, "--parallel") or self._args.switch("--kv-unified")
        cells = shape.context / (1 if is_unified else shape.slots)
        layer = max(feed_forward, cells * scores) + cells / 2 + 4 * width  # the mask has 16 bits
        results = shape.slots * logits  # its output buffer
        return int(4 * (max(batch * layer, min(outputs, 2 * batch) * logits) + results))

    def fit(self, device: str, context: int, path: Path) -> None:
        """`--fit` fills a GPU to its margin: it cuts an unset context, then moves layers off."""
        args = self._args
        margin = whole_number(args, "--fit-target", 1024) * MIB
        over = self.private[device] + self.kv[device] - max(self._devices.total(device) - margin, 0)
        if over > 0 and not args.has("--ctx-size"):
            least = min(whole_number(args, "--fit-ctx", FIT_CONTEXT) / context, 1)
            cut = min(over, int(self.kv[device] * (1 - least)))
            self.kv[device] -= cut
            over -= cut
        if over > 0 and device != HOST and fits_layers(args):
            moved = min(over, self.private[device])
            self.private[device] -= moved
            if maps_weights(args):
                self.shared[file_key(path)] += moved
            else:
                self.private[HOST] += moved


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0
