"""Models of a few MB with random weights, in the architectures whose caches are hard to move.

Their text is nonsense, but it depends on the whole context, so a wrong cache shows as another
greedy answer. They say only whole words, which tokenize back to the same ids, and never stop.
"""

import re
from functools import partial
from pathlib import Path

import gguf
import numpy as np

WIDTH, FEED_FORWARD, HEADS, HEAD_SIZE = 64, 128, 2, 32
STATE, STATE_GROUPS, STATE_HEADS, CONVOLUTION = 32, 2, 2, 4
WINDOW = 128
WORDS = 400
# Like Qwen's, it drops the thinking of the turns before the last user message.
TEMPLATE = Path(__file__).with_name("tiny.jinja")


def write(name, donor, path, vocabulary):
    """`name` is "hybrid", "hybrid-mtp", "window" or "moe".

    The model has the first `vocabulary` tokens of `donor`, a SmolLM2.
    """
    start = partial(_Builder, donor, path, vocabulary)
    if name == "window":
        builder = start("gemma3", layers=6)
        _sliding_layers(builder)
    elif name == "moe":
        builder = start("qwen3moe", layers=4)
        _expert_layers(builder)
    else:
        has_head = name == "hybrid-mtp"
        builder = start("qwen35", layers=4 + has_head)
        _hybrid_layers(builder, has_head)
    builder.finish()


def _ones(size):
    return np.ones(size, np.float32)


class _Builder:
    def __init__(self, donor, path, vocabulary, architecture, layers):
        self._architecture = architecture
        self._random = np.random.default_rng(1)
        self._file = gguf.GGUFWriter(path, architecture)
        tokens = self._borrow_tokenizer(gguf.GGUFReader(donor), vocabulary)
        self.settings(
            {
                "block_count": layers,
                "context_length": 32768,
                "embedding_length": WIDTH,
                "feed_forward_length": FEED_FORWARD,
                "attention.head_count": HEADS,
                "attention.head_count_kv": 1,
                "attention.key_length": HEAD_SIZE,
                "attention.value_length": HEAD_SIZE,
                "attention.layer_norm_rms_epsilon": 1e-6,
                "rope.dimension_count": HEAD_SIZE,
                "rope.freq_base": 10000.0,
            }
        )
        words = [at for at, token in enumerate(tokens) if re.fullmatch("Ġ[a-z]{3,}", token)][:WORDS]
        output = np.zeros((len(tokens), WIDTH), np.float16)
        output[words] = self.matrix(WORDS, WIDTH, gain=3)
        embeddings = self.matrix(len(tokens), WIDTH, gain=WIDTH**0.5).astype(np.float16)
        self._file.add_tensor("token_embd.weight", embeddings)
        self._file.add_tensor("output.weight", output)
        self._file.add_tensor("output_norm.weight", _ones(WIDTH))

    def _borrow_tokenizer(self, donor, size):
        tokens, kinds, merges = (
            donor.fields[f"tokenizer.ggml.{key}"].contents()
            for key in ("tokens", "token_type", "merges")
        )
        tokens, kinds = tokens[:size], kinds[:size]
        kept = set(tokens)
        merges = [pair for pair in merges if pair.replace(" ", "") in kept]
        tokens[3:5], kinds[3:5] = ["<think>", "</think>"], [gguf.TokenType.USER_DEFINED.value] * 2
        file = self._file
        file.add_tokenizer_model("gpt2")
        file.add_tokenizer_pre("smollm")
        file.add_token_list(tokens)
        file.add_token_types(kinds)
        file.add_token_merges(merges)
        file.add_bos_token_id(1)
        file.add_eos_token_id(2)
        file.add_add_bos_token(False)
        file.add_chat_template(TEMPLATE.read_text(encoding="utf-8").strip())
        return tokens

    def settings(self, values):
        file = self._file
        writers = {int: file.add_uint32, float: file.add_float32, list: file.add_array}
        for key, value in values.items():
            writers[type(value)](f"{self._architecture}.{key}", value)

    def matrix(self, outputs, inputs, gain=1.0):
        values = self._random.standard_normal((outputs, inputs))
        return (gain * values / inputs**0.5).astype(np.float32)

    def attention(self, queries):
        return {
            "attn_norm": _ones(WIDTH),
            "attn_q": self.matrix(queries, WIDTH),
            "attn_k": self.matrix(HEAD_SIZE, WIDTH),
            "attn_v": self.matrix(HEAD_SIZE, WIDTH),
            "attn_output": self.matrix(WIDTH, HEADS * HEAD_SIZE, gain=3),
            "attn_q_norm": 2 * _ones(HEAD_SIZE),
            "attn_k_norm": _ones(HEAD_SIZE),
            "post_attention_norm": _ones(WIDTH),
        }

    def feed_forward(self, gain):
        return {
            "ffn_gate": self.matrix(FEED_FORWARD, WIDTH),
            "ffn_up": self.matrix(FEED_FORWARD, WIDTH),
            "ffn_down": self.matrix(WIDTH, FEED_FORWARD, gain),
        }

    def layer(self, number, tensors):
        for name, tensor in tensors.items():
            suffix = "" if name in ("ssm_a", "ssm_dt.bias") else ".weight"
            self._file.add_tensor(f"blk.{number}.{name}{suffix}", tensor)

    def finish(self):
        self._file.write_header_to_file()
        self._file.write_kv_data_to_file()
        self._file.write_tensors_to_file()
        self._file.close()


def _hybrid_layers(builder, has_head):
    """Three recurrent layers, then one of attention."""
    inner = STATE * STATE_HEADS
    channels = 2 * STATE * STATE_GROUPS + inner
    builder.settings(
        {
            "full_attention_interval": 4,
            "rope.dimension_sections": [6, 5, 5, 0],
            "ssm.conv_kernel": CONVOLUTION,
            "ssm.group_count": STATE_GROUPS,
            "ssm.inner_size": inner,
            "ssm.state_size": STATE,
            "ssm.time_step_rank": STATE_HEADS,
            **({"nextn_predict_layers": 1} if has_head else {}),
        }
    )
    for number in range(3):
        # Slow to forget, and weak, so that the head guesses well without them.
        recurrent = {
            "attn_norm": _ones(WIDTH),
            "attn_qkv": builder.matrix(channels, WIDTH),
            "attn_gate": builder.matrix(inner, WIDTH),
            "ssm_conv1d": builder.matrix(channels, CONVOLUTION),
            "ssm_beta": builder.matrix(STATE_HEADS, WIDTH),
            "ssm_alpha": builder.matrix(STATE_HEADS, WIDTH),
            "ssm_out": builder.matrix(WIDTH, inner, gain=0.04),
            "ssm_dt.bias": 0 * _ones(STATE_HEADS),
            "ssm_a": -0.01 * _ones(STATE_HEADS),
            "ssm_norm": _ones(STATE),
            "post_attention_norm": _ones(WIDTH),
        }
        builder.layer(number, recurrent | builder.feed_forward(0.01))
    last = builder.attention(2 * HEADS * HEAD_SIZE) | builder.feed_forward(0.5)
    builder.layer(3, last)
    if has_head:  # a copy of the last layer, fed by the token alone
        norms = {f"nextn.{name}": _ones(WIDTH) for name in ("enorm", "hnorm", "shared_head_norm")}
        projection = {"nextn.eh_proj": np.eye(WIDTH, 2 * WIDTH, dtype=np.float32)}
        builder.layer(4, last | norms | projection)


def _sliding_layers(builder):
    """Five layers that see a window, then one that sees everything."""
    builder.settings({"attention.sliding_window": WINDOW})
    norms = {
        "post_attention_norm": 3 * _ones(WIDTH),
        "ffn_norm": _ones(WIDTH),
        "post_ffw_norm": _ones(WIDTH),
    }
    for number in range(6):
        attention = builder.attention(HEADS * HEAD_SIZE)
        builder.layer(number, attention | builder.feed_forward(1) | norms)


def _expert_layers(builder):
    """Four layers, each with 12 MiB of experts."""
    experts, width = 8, 2048
    builder.settings(
        {"expert_count": experts, "expert_used_count": 2, "expert_feed_forward_length": width}
    )
    shapes = {"gate": (width, WIDTH), "up": (width, WIDTH), "down": (WIDTH, width)}
    for number in range(4):
        tensors = builder.attention(HEADS * HEAD_SIZE)
        tensors["ffn_norm"] = tensors.pop("post_attention_norm")
        tensors["ffn_gate_inp"] = builder.matrix(experts, WIDTH)
        for name, shape in shapes.items():
            tensors[f"ffn_{name}_exps"] = np.stack([builder.matrix(*shape) for _ in range(experts)])
        builder.layer(number, tensors)
