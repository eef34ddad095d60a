"""The sizes of a model's KV cache and of the host's prompt cache."""

from dataclasses import dataclass

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.loading import whole_number
from draftgate.engine.client.prompt_cache import USUAL_MIB
from draftgate.engine.files.gguf import TENSOR_TYPES, Gguf
from draftgate.memory.footprint import GIB, MIB

AUTO_SLOTS = 4
CACHED_CONTEXTS = 8
SMALL_MODEL = 2 * GIB
MAX_LAYERS = 4096

_BYTES_PER_VALUE = {name: size / block for name, block, size in TENSOR_TYPES.values()}
# One layer in this many sees the whole context, where the file has a window but no pattern.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "exaone4": 4}
# These keep a recurrent state for each drafted token. Others go back to a checkpoint in RAM.
_KEEP_DRAFT_STATES = ("qwen35", "nemotron_h")


@dataclass(frozen=True, slots=True)
class CacheShape:
    context: int
    slots: int = AUTO_SLOTS
    key_type: str | None = None
    value_type: str | None = None
    full_window: bool = False
    batch: int = 512
    drafted: int = 0  # tokens of a draft, after each of which a recurrent state is kept


def layer_count(model: Gguf) -> int:
    return min(model.number("block_count"), MAX_LAYERS)


def head_layers(model: Gguf) -> int:
    """The last layers, which are a built-in MTP head. A file of a head alone has none to spare."""
    head = model.number("nextn_predict_layers")
    return head if head < layer_count(model) else 0


def kv_by_layer(model: Gguf, shape: CacheShape) -> list[int]:
    """Bytes of attention cache or recurrent state in each layer."""
    heads = max(model.number("attention.head_count"), 1)
    key = model.number("attention.key_length", model.number("embedding_length") // heads)
    value = model.number("attention.value_length", key)
    if model.number("attention.key_length_mla"):
        value = 0  # latent attention stores one vector for both
    window = model.number("attention.sliding_window")
    interval = model.number("full_attention_interval") or 1
    states = shape.slots * (1 + shape.drafted * model.architecture.startswith(_KEEP_DRAFT_STATES))
    uncached = model.number("attention.shared_kv_layers") + head_layers(model)
    sizes = []
    for layer in range(layer_count(model) - uncached):
        kv_heads = _of_layer(model, "attention.head_count_kv", layer, heads)
        if not kv_heads or (layer + 1) % interval or not model.number("attention.head_count"):
            sizes.append(_recurrent_state(model) * states)
            continue
        cells, widths = shape.context, (key, value)
        if window and _is_windowed(model, layer):
            widths = (
                model.number("attention.key_length_swa", key),
                model.number("attention.value_length_swa", value),
            )
            if not shape.full_window:
                cells = min(cells, window * shape.slots + shape.batch)
        per_head = widths[0] * _width(shape.key_type) + widths[1] * _width(shape.value_type)
        sizes.append(int(-(-cells // 256) * 256 * kv_heads * per_head))
    return sizes


def prompt_cache(args: LlamaArgs, kv: int, weights: int) -> int:
    """Host memory to set aside for `--cache-ram`, which fills with the conversations served.

    The default limit is many times a small model's whole size, and counting it would keep a
    laptop to one profile.
    """
    limit = whole_number(args, "--cache-ram", -1, least=-1)
    if limit >= 0:
        return min(limit * MIB, CACHED_CONTEXTS * kv)
    if args.has("--cache-ram"):
        return CACHED_CONTEXTS * kv
    return min(USUAL_MIB * MIB, kv if weights < SMALL_MODEL else CACHED_CONTEXTS * kv)


def _width(cache_type: str | None) -> float:
    return _BYTES_PER_VALUE.get((cache_type or "f16").lower(), 2.0)


def _of_layer(model: Gguf, key: str, layer: int, default: int) -> int:
    value = model.get(key)
    if isinstance(value, tuple):
        value = value[layer] if layer < len(value) else default
    return int(value) if isinstance(value, int) and value >= 0 else default


def _is_windowed(model: Gguf, layer: int) -> bool:
    key = "attention.sliding_window_pattern"
    if isinstance(model.get(key), tuple):
        return bool(_of_layer(model, key, layer, 0))
    period = model.number(key) or _WINDOW_PERIODS.get(model.architecture, 1)
    return (layer + 1) % period != 0


def _recurrent_state(model: Gguf) -> int:
    inner, state = model.number("ssm.inner_size"), model.number("ssm.state_size")
    channels = inner + 2 * model.number("ssm.group_count") * state
    return 4 * (max(model.number("ssm.conv_kernel") - 1, 0) * channels + state * inner)
