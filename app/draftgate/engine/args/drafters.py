"""The types of drafter, and which one a file was made for."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.files.gguf import Gguf, try_gguf
from draftgate.engine.files.hub import COMPANIONS, Repository

PLAIN = "draft-simple"
MTP = "draft-mtp"
DFLASH = "draft-dflash"
DSPARK = "draft-dspark"


@dataclass(frozen=True, slots=True)
class DraftType:
    title: str
    word: str  # marks its architecture, and the names of its files and repositories
    mark: str | None = None  # part of the name of a tensor or a key that only this type has
    extends: str | None = None  # the type that runs it on builds whose help lacks its own
    # Where it drafts a block at a time: the places in a block that hold no drafted token.
    anchors: int | None = None


# By --spec-type, with the likeliest to be fastest first. A header is of the first that it matches.
TYPES = {
    "draft-lilicorr": DraftType("a LiLiCorr drafter", "lilicorr", "lilicorr", DFLASH, anchors=1),
    "draft-dflash2": DraftType("a DFlash2 drafter", "dflash2", "selector_", DFLASH, anchors=1),
    DSPARK: DraftType("a DSpark drafter", "dspark", "markov", anchors=0),
    DFLASH: DraftType("a DFlash drafter", "dflash", anchors=1),
    MTP: DraftType("an MTP head", "mtp"),
    "draft-eagle3": DraftType("an EAGLE drafter", "eagle"),
    PLAIN: DraftType("a plain draft model", "draft"),
}


def drafter_type(
    args: LlamaArgs,
    base_dir: Path | None,
    *,
    prefers_head: bool = False,
    listed: Collection[str] = (),
) -> str:
    """The --spec-type for the drafter, by its header, or by its name where that cannot be read.

    A whole model with an MTP head can draft either way; `prefers_head` says which.
    `listed` are the types in the binary's help.
    """
    repository = args.value("--hf-repo-draft")
    name = re.split(r"[/\\]", repository or args.value("--model-draft") or "")[-1]
    kind = type_by_name(name) or PLAIN
    if repository and kind == MTP:  # such a repository mostly holds a whole model
        kind = PLAIN
    for _, file in args.inputs("--model-draft") if base_dir else ():
        if header := try_gguf(Path(base_dir or "", file)):
            read = type_by_header(header, prefers_head=prefers_head)
            # A fork's DSpark header can look like DFlash, and then only the name tells.
            kind = kind if (kind, read) == (DSPARK, DFLASH) else read
    return kind if kind in listed else TYPES[kind].extends or kind


def type_in_repository(args: LlamaArgs, env: Mapping[str, str]) -> str | None:
    """The type of drafter that the server would find in `-hfd`. None if that is not cached yet."""
    repository = Repository(args.value("--hf-repo-draft") or "", env)
    if companion := repository.companion(list(COMPANIONS)):
        return companion[0]
    # The model's own repository is named for its drafter, which may not have been fetched yet.
    if repository.name == (args.value("--hf-repo") or "").partition(":")[0]:
        return None
    header = try_gguf(repository.model())
    kind = type_by_header(header, prefers_head=True) if header else None
    return kind and (TYPES[kind].extends or kind)


def has_mtp_head(model: Gguf) -> bool:
    return any("nextn" in tensor.name or "mtp" in tensor.name for tensor in model.tensors)


def type_by_header(header: Gguf, *, prefers_head: bool = False) -> str:
    names = [tensor.name for tensor in header.tensors]
    by_architecture = type_by_name(header.architecture.replace("assistant", " mtp"))
    if by_architecture in (None, PLAIN):
        is_head_alone = not any(name.startswith("blk.1.") for name in names)
        has_head = any(".nextn." in name for name in names)
        by_architecture = MTP if has_head and (is_head_alone or prefers_head) else PLAIN
    marks = " ".join([*names, *header.metadata])
    return next(
        kind
        for kind, row in TYPES.items()
        if kind == by_architecture or (row.mark and row.mark in marks)
    )


def type_by_name(name: str) -> str | None:
    lower = name.lower()
    words = {*re.findall("[a-z]+", lower), *re.findall(r"[a-z]+\d*", lower)}
    return next((kind for kind, row in TYPES.items() if row.word in words), None)


def longest_draft(drafter: Gguf, kind: str) -> int | None:
    """The most tokens that a block drafter can draft at once. None for any other drafter."""
    sizes = (v for k, v in drafter.metadata.items() if k.endswith(".block_size"))
    block = next((size for size in sizes if isinstance(size, int)), 0)
    anchors = TYPES[kind].anchors if kind in TYPES else None
    if anchors is None:
        return None
    most = block - (1 if drafter.get("sample_from_anchor") is False else anchors)
    return most if most > 0 else None
