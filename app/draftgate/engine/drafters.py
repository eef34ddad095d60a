"""Which kind of speculation a drafter was made for."""

import re
from pathlib import Path

from draftgate.engine.gguf import GgufError, read_gguf
from draftgate.engine.llama_args import LlamaArgs

PLAIN = "draft-simple"
# DSpark comes first: it extends DFlash, and may carry that architecture's name.
_SIGNS = {
    "dspark": "draft-dspark",
    "dflash": "draft-dflash",
    "eagle": "draft-eagle3",
    "mtp": "draft-mtp",
}


def drafter_type(args: LlamaArgs, base_dir: Path | None) -> str:
    """The --spec-type for the drafter, by its header, or by its name where that cannot be read."""
    for _, name in args.inputs("--model-draft") if base_dir else ():
        try:
            return _by_header(Path(base_dir or "", name))
        except GgufError:
            break
    repository = args.value("--hf-repo-draft")
    kind = _by_name(re.split(r"[/\\]", repository or args.value("--model-draft") or "")[-1])
    # A repository with MTP in its name mostly holds a whole model.
    return PLAIN if kind is None or (repository and kind == "draft-mtp") else kind


def _by_name(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((kind for sign, kind in _SIGNS.items() if sign in words), None)


def _by_header(path: Path) -> str:
    header = read_gguf(path)
    names = [tensor.name for tensor in header.tensors]
    if any("markov" in name for name in names):
        return "draft-dspark"
    if kind := _by_name(header.architecture.replace("assistant", " mtp")):
        return _by_name(path.name) or kind if kind == "draft-dflash" else kind
    # A whole model that also carries an MTP head can draft as any other does.
    is_head_alone = not any(name.startswith("blk.1.") for name in names)
    return "draft-mtp" if is_head_alone and any(".nextn." in name for name in names) else PLAIN
