"""Write a Hugging Face Llama checkpoint with SmolLM2's tokenizer as GGUF, with numpy alone."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

SOURCE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_MATRIX_TYPES = {
    gguf.LlamaFileType.ALL_F32: gguf.GGMLQuantizationType.F32,
    gguf.LlamaFileType.MOSTLY_Q8_0: gguf.GGMLQuantizationType.Q8_0,
}
Weights = NDArray[np.float32]


def convert_llama(
    sources: Mapping[str, Path],
    target: Path,
    name: str,
    file_type: gguf.LlamaFileType,
    console: Console,
) -> None:
    config, tokenizer, tokenizer_config = (
        json.loads(sources[file].read_bytes()) for file in SOURCE_FILES[:3]
    )
    writer = gguf.GGUFWriter(target, "llama")
    try:
        writer.add_name(name)
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_architecture(writer, config)
        _add_tokenizer(writer, config, tokenizer, tokenizer_config)
        with SafetensorsLocal(sources["model.safetensors"]) as tensors:
            _write(writer, config, tensors, _MATRIX_TYPES[file_type], console)
    finally:
        writer.close()


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def _add_tokenizer(
    writer: gguf.GGUFWriter,
    config: dict[str, Any],
    tokenizer: dict[str, Any],
    tokenizer_config: dict[str, Any],
) -> None:
    vocabulary: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    special = {added["content"] for added in tokenizer["added_tokens"] if added["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer_config["chat_template"])


def _write(
    writer: gguf.GGUFWriter,
    config: dict[str, Any],
    tensors: Mapping[str, LocalTensor],
    matrix_type: gguf.GGMLQuantizationType,
    console: Console,
) -> None:
    """Describe every tensor first, so that only one is in memory at a time."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    plan = []
    for source_name, tensor in tensors.items():
        name = names.get_name(source_name, try_suffixes=(".weight",))
        if name is None:
            raise ValueError(f"{source_name} is not a tensor of the Llama architecture")
        stored_as = matrix_type if len(tensor.shape) == 2 else gguf.GGMLQuantizationType.F32
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored_as)
        size = int(np.prod(byte_shape))
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), size, raw_dtype=stored_as)
        plan.append((name, tensor, stored_as))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, tensor, stored_as in track(plan, "Converting to GGUF", console=console):
        weights = _read_bfloat16(tensor)
        if name.endswith("attn_q.weight"):
            weights = interleave_rotary_halves(weights, config["num_attention_heads"])
        elif name.endswith("attn_k.weight"):
            weights = interleave_rotary_halves(weights, config["num_key_value_heads"])
        writer.write_tensor_data(gguf.quantize(weights, stored_as))


def _read_bfloat16(tensor: LocalTensor) -> Weights:
    """A bfloat16 is the upper half of a float32."""
    if tensor.dtype != "BF16":
        raise ValueError(f"expected BF16 weights, found {tensor.dtype}")
    halves = np.asarray(tensor.mmap_bytes()).view("<u2")
    return (halves.astype(np.uint32) << 16).view(np.float32).reshape(tensor.shape)


def interleave_rotary_halves(weights: Weights, heads: int) -> Weights:
    """Transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
