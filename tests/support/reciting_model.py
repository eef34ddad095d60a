"""A model whose weights make it recite a tool call, which no small trained model would write.

While its prompt has more of ASK than of RESULT, it says the given pieces, a token each.
Otherwise it says DONE.
"""

from itertools import product
from string import ascii_lowercase

import gguf
import numpy as np

ASK, RESULT, DONE = "Multiply-now", "tool-42", "It is done."
WIDTH, END = 64, 2
# What the dimensions of a token's state stand for. Each piece has one of the rest.
ORDINARY, MARK, OPEN_ASKS, IS_DONE, FIRST_PIECE = range(5)


def write(path, pieces, *, stuck_at=None):
    """It repeats the piece `stuck_at` for ever. The pieces must differ, and be no plain words."""
    kind, letters = gguf.TokenType, f"▁{ascii_lowercase}"
    tokens = dict.fromkeys(["<unk>", "<|im_start|>", "<|im_end|>"], kind.CONTROL)
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    tokens |= {"".join(t): kind.NORMAL for n in (1, 2, 3) for t in product(letters, repeat=n)}
    ask, result, done, *said = range(len(tokens), len(tokens) + 3 + len(pieces))
    tokens |= dict.fromkeys([ASK, RESULT, DONE, *pieces], kind.USER_DEFINED)
    embeddings, output = np.zeros((2, len(tokens), WIDTH), np.float32)
    embeddings[:done, ORDINARY] = 1
    embeddings[[ask, result], MARK] = 1, -1
    output[done, ORDINARY] = output[said[0], OPEN_ASKS] = 100
    embeddings[done, IS_DONE], output[END, IS_DONE] = 1, 1e9
    for at, (token, following) in enumerate(zip(said, [*said[1:], END], strict=True)):
        embeddings[token, FIRST_PIECE + at] = 1
        output[token if at == stuck_at else following, FIRST_PIECE + at] = 1e9
    names = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    layer = {name: np.zeros((WIDTH, WIDTH), np.float32) for name in names}
    # With no queries, attention is the mean of the marks over the whole prompt.
    layer["attn_v"][0, MARK], layer["attn_output"][OPEN_ASKS, 0] = 10, 2000
    layer["attn_norm"] = layer["ffn_norm"] = ones = np.ones(WIDTH, np.float32)

    file = gguf.GGUFWriter(path, "llama")
    file.add_block_count(1)
    file.add_context_length(65536)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(WIDTH)
    file.add_head_count(1)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_tokenizer_model("llama")
    file.add_token_list(list(tokens))
    file.add_token_types([each.value for each in tokens.values()])
    file.add_add_space_prefix(False)
    file.add_eos_token_id(END)
    file.add_add_bos_token(False)
    tensors = {"token_embd": embeddings, "output": output, "output_norm": ones}
    for name, tensor in (tensors | {f"blk.0.{n}": t for n, t in layer.items()}).items():
        file.add_tensor(f"{name}.weight", tensor)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path
