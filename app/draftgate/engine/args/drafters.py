"""Which kind of speculation a drafter was made for."""

import re
from collections.abc import Mapping
from pathlib import Path

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.files.gguf import Gguf, GgufError, read_gguf
from draftgate.engine.files.hub import COMPANIONS, Repository

PLAIN = "draft-simple"
MTP = "draft-mtp"
# DSpark comes first: it extends DFlash, and may carry that architecture's name.
_SIGNS = {"dspark": "draft-dspark", "dflash": "draft-dflash", "eagle": "draft-eagle3", "mtp": MTP}


def drafter_type(args: LlamaArgs, base_dir: Path | None, *, prefers_head: bool = False) -> str:
    """The --spec-type for the drafter, by its header, or by its name where that cannot be read.

    A whole model with an MTP head can draft either way; `prefers_head` says which.
    """
    for _, name in args.inputs("--model-draft") if base_dir else ():
        try:
            return type_by_header(Path(base_dir or "", name), prefers_head=prefers_head)
        except GgufError:
            break
    repository = args.value("--hf-repo-draft")
    kind = _by_name(re.split(r"[/\\]", repository or args.value("--model-draft") or "")[-1])
    # A repository with MTP in its name mostly holds a whole model.
    return PLAIN if kind is None or (repository and kind == MTP) else kind


def type_in_repository(args: LlamaArgs, env: Mapping[str, str]) -> str | None:
    """For `-hfd`, on a build that looks there for a drafter. None where the cache does not tell."""
    repository = Repository(args.value("--hf-repo-draft") or "", env)
    if companion := repository.companion(list(COMPANIONS)):
        return companion[0]
    # The model's own repository is named for its drafter, which may not have been fetched yet.
    if repository.name == (args.value("--hf-repo") or "").partition(":")[0]:
        return None
    try:
        return type_by_header(path, prefers_head=True) if (path := repository.model()) else None
    except GgufError:
        return None


def has_mtp_head(model: Gguf) -> bool:
    return any("nextn" in tensor.name or "mtp" in tensor.name for tensor in model.tensors)


def type_by_header(path: Path, *, prefers_head: bool) -> str:
    """Raises GgufError."""
    header = read_gguf(path)
    names = [tensor.name for tensor in header.tensors]
    if any("markov" in name for name in names):
        return "draft-dspark"
    if kind := _by_name(header.architecture.replace("assistant", " mtp")):
        return _by_name(path.name) or kind if kind == "draft-dflash" else kind
    is_head_alone = not any(name.startswith("blk.1.") for name in names)
    has_head = any(".nextn." in name for name in names)
    return MTP if has_head and (is_head_alone or prefers_head) else PLAIN


def _by_name(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((kind for sign, kind in _SIGNS.items() if sign in words), None)
