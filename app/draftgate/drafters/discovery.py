"""The drafters that a model has on this machine, named or not. Blocks, and downloads nothing."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from draftgate.engine.args.drafters import MTP, PLAIN, has_mtp_head, type_by_header
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.speculation import LONGEST_DRAFT, Drafter
from draftgate.engine.dialects import dialect_of_binary
from draftgate.engine.files.gguf import Gguf, GgufError, read_gguf
from draftgate.engine.files.hub import with_cached_files
from draftgate.engine.process.binary import BinaryInfo

MOST_FILES_READ, MOST_FILES_TAKEN = 32, 2
LARGEST_SHARE = 0.25  # of the model's size; a larger file is another model, not a drafter


def header_of(args: LlamaArgs, env: Mapping[str, str], cwd: Path, flag: str) -> Gguf | None:
    """Of `--model` or `--model-draft`. None where the file is not here yet, or is damaged."""
    for _, name in with_cached_files(args, env).inputs(flag):
        with suppress(GgufError):
            return read_gguf(cwd / name)
    return None


def drafters_for(model: Gguf, info: BinaryInfo) -> list[Drafter]:
    """Its own head, then the files beside it that suit it, as far as this build can run them."""
    found = [Drafter(MTP)] if has_mtp_head(model) else []
    beside = (drafter for drafter in _beside(model) if _runs(drafter.kind, info))
    found += sorted(beside, key=lambda drafter: drafter.kind == PLAIN)[:MOST_FILES_TAKEN]
    return [drafter for drafter in found if _runs(drafter.kind, info)]


def longest_draft(drafter: Gguf, kind: str) -> int | None:
    """What its block allows, where it has one."""
    sizes = (v for k, v in drafter.metadata.items() if k.endswith(".block_size"))
    block = next((size for size in sizes if isinstance(size, int)), 0)
    # A DFlash block starts with the last accepted token.
    most = block if kind == "draft-dspark" else block - 1
    return most if kind != PLAIN and most > 0 else None


def _runs(kind: str, info: BinaryInfo) -> bool:
    name = dialect_of_binary(info).type_names.get(kind, kind)
    return name in info.spec_types or (kind == PLAIN and info.knows("--model-draft"))


def _beside(model: Gguf) -> Iterator[Drafter]:
    """The smallest first."""
    sizes = {}
    with suppress(OSError):
        for path in islice(model.files[0].parent.glob("*.gguf"), 1000):
            with suppress(OSError):
                sizes[path] = path.stat().st_size
    small = [p for p, size in sizes.items() if size <= LARGEST_SHARE * model.weights]
    for path in sorted(set(small) - set(model.files), key=lambda p: (sizes[p], p))[
        :MOST_FILES_READ
    ]:
        with suppress(GgufError):
            header, kind = read_gguf(path), type_by_header(path, prefers_head=False)
            if _suits(model, header, kind):
                longest = longest_draft(header, kind) or LONGEST_DRAFT
                yield Drafter(kind, LlamaArgs(["-md", str(path)]), longest)


def _suits(model: Gguf, drafter: Gguf, kind: str) -> bool:
    is_whole = drafter.weights <= LARGEST_SHARE * model.weights and drafter.number("block_count")
    if not is_whole or "bert" in drafter.architecture:
        return False
    if drafter.vocabulary.size and not model.vocabulary.suits(drafter.vocabulary):
        return False
    if kind == PLAIN:
        return drafter.vocabulary.size > 0
    # The others read the model's hidden states, so they are made for one width.
    keys = ("target_hidden_size", "embedding_length_out", "embedding_length")
    width = next(filter(None, map(drafter.number, keys)), 0)
    layers_fit = drafter.number("target_layers") <= model.number("block_count")
    return width == model.number("embedding_length") and layers_fit
