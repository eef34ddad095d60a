"""GGUF files with a real header and no weights: sparse, so a 70 GB model costs no disk."""

import math
import struct

from draftgate.engine.files.gguf import TENSOR_TYPES

F32, F16, Q8_0, Q4_K = 0, 1, 8, 12


def _string(text):
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _typed(value):
    if isinstance(value, bool):
        return 7, struct.pack("<?", value)
    if isinstance(value, int):
        return 4, struct.pack("<I", value)
    if isinstance(value, float):
        return 6, struct.pack("<f", value)
    if isinstance(value, str):
        return 8, _string(value)
    items = [_typed(item) for item in value]
    return 9, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)


def write_gguf(path, metadata, tensors=()):
    """`tensors`: (name, shape, type id), with a size in bytes added to play a fork's layout."""
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        kind, data = _typed(value)
        header += _string(key) + struct.pack("<I", kind) + data
    offset = 0
    for name, shape, type_id, *size in tensors:
        header += _string(name)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, offset)
        _, block, block_bytes = TENSOR_TYPES.get(type_id, ("", 1, 1))
        offset += -(-(size[0] if size else math.prod(shape) * block_bytes // block) // 32) * 32
    with path.open("wb") as file:
        file.write(header)
        file.truncate(-(-len(header) // 32) * 32 + offset)
    return path


def write_model(
    path,
    *,
    architecture="llama",
    layers=32,
    layer_mib=256,
    expert_mib=0,
    tokens=1000,
    keys=None,
    head=False,
):
    """A model whose KV cache takes 4 KiB a token in each layer. `keys` lack the prefix."""
    settings = {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": 4096,
        "feed_forward_length": 11008,
        "attention.head_count": 32,
        "attention.head_count_kv": 8,
    } | (keys or {})
    metadata = {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in settings.items()},
        "tokenizer.ggml.tokens": [f"t{n}" for n in range(tokens)],
    }
    tensors = [(f"{name}.weight", (4096, tokens), F16) for name in ("token_embd", "output")]
    for layer in range(layers):
        tensors.append((f"blk.{layer}.attn_q.weight", (2**19, layer_mib), F16))
        if expert_mib:
            tensors.append((f"blk.{layer}.ffn_up_exps.weight", (2**19, expert_mib), F16))
    if head:
        tensors.append((f"blk.{layers - 1}.nextn.eh_proj.weight", (4096, 8), F16))
    return write_gguf(path, metadata, tensors)


def write_projector(path, width=64):
    """For images, all zeros. A real server loads it beside a model of this width."""
    vision = {"image_size": 16, "patch_size": 4, "block_count": 0, "projection_dim": width}
    vision |= {"embedding_length": 32, "feed_forward_length": 32, "attention.head_count": 1}
    vision |= {
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    metadata = {
        "general.architecture": "clip",
        "clip.projector_type": "gemma3",
        "clip.has_vision_encoder": True,
        **{f"clip.vision.{key}": value for key, value in vision.items()},
    }
    tensors = [
        ("v.patch_embd.weight", (4, 4, 3, 32), F16),
        ("v.position_embd.weight", (32, 16), F32),
        ("mm.input_projection.weight", (width, 32), F32),
        ("mm.soft_emb_norm.weight", (32,), F32),
    ]
    return write_gguf(path, metadata, tensors)
