"""Headers of a model and of drafters for it, and a Hugging Face cache to put them in."""

from tests.support.gguf_files import F16, Q4_K, Q8_0, write_gguf

WORDS = [f"t{n}" for n in range(300)]
TYPE_IDS = {"f16": F16, "q8": Q8_0, "q4": Q4_K, "q2": 10}
COMMIT = "a" * 40


def gguf(path, architecture="llama", *, layers=2, rows=64, bits="q8", more=(), top=None, **keys):
    """`more` are further tensors' names. `top` are keys without the architecture's prefix."""
    settings = {"block_count": layers, "embedding_length": 256, "context_length": 4096} | keys
    metadata = {
        "general.architecture": architecture,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": WORDS,
        **{f"{architecture}.{key}": value for key, value in settings.items()},
        **(top or {}),
    }
    names = [*(f"blk.{layer}.attn_q.weight" for layer in range(layers)), *more]
    path.parent.mkdir(parents=True, exist_ok=True)
    stated = {key: value for key, value in metadata.items() if value is not None}
    return write_gguf(path, stated, [(name, (256, rows), TYPE_IDS[bits]) for name in names])


def model(path, **settings):
    return gguf(path, **{"layers": 12, "rows": 512, **settings})


def dflash(path, **settings):
    return gguf(path, "dflash", **{"block_size": 8, "target_layers": [1, 5, 9], **settings})


def dspark(path, **settings):
    return dflash(path, more=["markov_w1.weight"], **settings)


def dflash2(path, **settings):
    return dflash(path, more=["selector_hidden.weight"], **settings)


def based_on(repository):
    return {"general.base_model.0.repo_url": f"https://huggingface.co/{repository}"}


def snapshot(cache, repository, commit=COMMIT):
    """Its folder, which is also made the repository's `main` unless it has one."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    (folder / "refs").mkdir(parents=True, exist_ok=True)
    if not (folder / "refs" / "main").exists():
        (folder / "refs" / "main").write_text(commit)
    return folder / "snapshots" / commit
