"""A command's speculation as a drafter and its settings, and such settings as arguments again."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from draftgate.engine.args import flags
from draftgate.engine.args.drafters import PLAIN
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.process.binary import BinaryInfo

NGRAM = "ngram-simple"
NGRAM_MOD = "ngram-mod"  # upstream's default. It is only ever tried alone, with its own settings
LONGEST_DRAFT = 16
_LENGTHS = ("--spec-draft-n-max", "--draft-max")
_P_MIN = "--draft-p-min"
_UNSTATED = {"n_max": "16", "p_min": "0.75"}  # the defaults of a build whose help has none
_OTHER_SETTINGS = re.compile(
    r"--(spec-ngram-.*|spec-default|spec-draft-n-min|draft-min|no-spec-.*)"
)


@dataclass(frozen=True, slots=True)
class Drafter:
    """A built-in head, a file, or n-grams."""

    kind: str  # as mainline names it
    args: LlamaArgs = field(default_factory=LlamaArgs)  # that name its file and place it
    longest: int = field(default=LONGEST_DRAFT, compare=False)

    @classmethod
    def of(cls, kind: str, file: Path | None, longest: int = LONGEST_DRAFT) -> Self:
        return cls(kind, LlamaArgs(["-md", str(file)] if file else []), longest)

    def spelled(self, length: int | None, p_min: float, *, chained: bool) -> LlamaArgs:
        """In the spelling of newer mainline, which `translate` takes to any build."""
        words = ["--spec-type", f"{NGRAM},{self.kind}" if chained else self.kind]
        if length:
            words += [_LENGTHS[0], str(length), "--spec-draft-p-min", f"{p_min:g}"]
        return self.args + LlamaArgs(words)


@dataclass(frozen=True, slots=True)
class Speculation:
    drafter: Drafter
    length: int | None = None
    p_min: float = 0.0
    chained: bool = False
    is_all: bool = True  # False: the command has settings beside these


def read_speculation(args: LlamaArgs, info: BinaryInfo) -> Speculation | None:
    """Read translated arguments, with the build's defaults. None unless there is one drafter."""
    kinds = args.draft_kinds()
    ngrams = [kind for kind in kinds if not kind.startswith("draft-")]
    weighted = [kind for kind in kinds if kind not in ngrams]
    weighted = weighted or [PLAIN] * args.has(*flags.DRAFTER_SOURCES)
    rest = args.speculative().without("--spec-type", *_LENGTHS, _P_MIN)
    own = rest.where(lambda option: not _OTHER_SETTINGS.fullmatch(option.name))
    staged = _stage_settings(args)
    is_all = own == rest and ngrams in ([], [NGRAM]) and staged.keys() <= _UNSTATED.keys()
    if not weighted and ngrams == [NGRAM]:
        is_bare = is_all and not staged and not args.has(*_LENGTHS)
        return Speculation(Drafter(NGRAM), is_all=is_bare)
    if len(weighted) != 1:
        return None
    try:
        length = int(_setting(args, info, staged, "n_max", _LENGTHS))
        p_min = float(_setting(args, info, staged, "p_min", (_P_MIN,)))
    except ValueError:
        return None
    is_sound = length > 0 and 0 <= p_min <= 1
    return Speculation(Drafter(weighted[0], own), length, p_min, bool(ngrams), is_all and is_sound)


def _stage_settings(args: LlamaArgs) -> dict[str, str]:
    """ik_llama.cpp's `TYPE:key=value`. Those of an earlier stage count as other settings."""
    found = {}
    for place, stage in enumerate(reversed(args.values("--spec-type"))):
        for pair in filter(None, stage.partition(":")[2].split(",")):
            key, _, value = pair.partition("=")
            found[f"{place} {key}" if place else key] = value
    return found


def _setting(
    args: LlamaArgs, info: BinaryInfo, staged: dict[str, str], key: str, spellings: tuple[str, ...]
) -> str:
    stated = (*map(args.value, spellings), staged.get(key), *map(info.defaults.get, spellings))
    return next(filter(None, stated), _UNSTATED[key])
