"""Whether a file was made to draft for a model, as far as the two headers show. No I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path

from draftgate.engine.args.drafters import MTP, PLAIN, TYPES, longest_draft, type_by_header
from draftgate.engine.args.speculation import LONGEST_DRAFT
from draftgate.engine.files.gguf import Gguf

# Shares of the model's size. A larger file is another model, and too slow to draft with.
LARGEST_PLAIN_SHARE = 0.25
LARGEST_SHARE = 0.5  # a drafter in BF16 can be two fifths of a small model in Q4
FEWEST_BITS = 4  # per weight. Coarser quantisations guess worse, and finer ones only use memory

_QUANTISATION = re.compile(
    r"(?<![a-z0-9])(ud-)?(i?q\d(_[a-z0-9]{1,3})*|b?fp?(16|32)|(mx|nv)fp4)(?![a-z0-9])"
)
# Words that differ between the names of a model, its conversion and its drafter.
_SUFFIXES = {"gguf", "base", "instruct", "it", "chat", "eagle3", *(t.word for t in TYPES.values())}


@dataclass(frozen=True, slots=True)
class Match:
    """A drafter that suits the model."""

    kind: str  # its --spec-type, as mainline names it
    path: Path | None = None  # None: the head in the model's own file
    size: int = 0  # bytes
    parameters: int = 0
    longest: int = LONGEST_DRAFT
    family: int = 0  # equal for the quantisations of one drafter
    is_for_a_fork: bool = False

    @property
    def rank(self) -> int:
        """Lower for the types that are likelier to be fast."""
        return list(TYPES).index(self.kind)


def match(model: Gguf, drafter: Gguf) -> Match | None:
    kind = type_by_header(drafter)
    share = LARGEST_PLAIN_SHARE if kind == PLAIN else LARGEST_SHARE
    is_small = 0 < drafter.weights <= share * model.weights
    if not (is_small and drafter.number("block_count") and _suits(model, drafter, kind)):
        return None
    return Match(
        kind,
        drafter.files[0],
        drafter.weights,
        sum(prod(tensor.shape) for tensor in drafter.tensors),
        longest_draft(drafter, kind) or LONGEST_DRAFT,
        _family(drafter),
        drafter.architecture.endswith("-draft"),  # mainline has no such architecture
    )


def _family(drafter: Gguf) -> int:
    name = str(drafter.metadata.get("general.name") or drafter.files[0].stem)
    return hash((without_quantisation(name), _shapes(drafter)))


def without_quantisation(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", _QUANTISATION.sub("", name.lower())))


def before_quantisation(name: str) -> str:
    """A model's name, from that of its file or of its repository."""
    return _QUANTISATION.split(name.lower())[0].partition("gguf")[0].strip(" ._-")


def preference(size: int, parameters: int) -> tuple[bool, int]:
    """Lowest for the quantisation to try: the smallest that is fine enough, or else the finest."""
    is_coarse = 8 * size < FEWEST_BITS * parameters
    return is_coarse, -size if is_coarse else size


def _suits_as_plain(model: Gguf, drafter: Gguf) -> bool:
    embeds = (
        "bert" in drafter.architecture
        or drafter.number("pooling_type")
        or drafter.get("attention.causal") is False
    )
    is_the_model = _shapes(drafter) == _shapes(model)
    return not (embeds or is_the_model) and model.shares_tokenizer_with(drafter)


def _suits(model: Gguf, drafter: Gguf, kind: str) -> bool:
    if kind == PLAIN:
        return _suits_as_plain(model, drafter)
    # Every other type reads the model's hidden states, so it was trained for one model.
    keys = ("target_hidden_size", "embedding_length_out", "embedding_length")
    width = next(filter(None, map(drafter.number, keys)), 0)
    if width != model.number("embedding_length"):
        return False
    if drafter.number("target_layers") > model.number("block_count"):
        return False
    if kind == MTP and not drafter.architecture.startswith(model.architecture):
        return False
    if not drafter.vocabulary.size:  # nothing but a name can tell
        return _name_one_model(_names(model), _names(drafter))
    # Two releases of a model can have one shape and one tokenizer.
    bases = drafter.base_repositories
    if model.base_repositories and bases and not _name_one_model(_names(model), bases):
        return False
    return model.vocabulary.suits(drafter.vocabulary)


def _shapes(header: Gguf) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((tensor.name, tensor.shape) for tensor in header.tensors)


def _names(header: Gguf) -> list[str]:
    return [str(header.metadata.get("general.name", "")), *header.base_repositories]


def _name_one_model(ours: Iterable[str], theirs: Iterable[str]) -> bool:
    """Either name may have more words, such as a publisher's or a fine-tune's."""
    cores = [list(filter(None, map(_core, names))) for names in (ours, theirs)]
    return any(a in b or b in a for a in cores[0] for b in cores[1])


def _core(name: str) -> str:
    words = without_quantisation(name.rpartition("/")[2]).split()
    return "".join(word for word in words if word not in _SUFFIXES)
