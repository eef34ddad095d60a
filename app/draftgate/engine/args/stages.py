"""ik_llama.cpp's way to spell speculation: `--spec-type TYPE:key=value,...` for each stage."""

import re

from draftgate.engine.args.eras import Rewrite
from draftgate.engine.args.llama_args import MAINLINE_NAMES, LlamaArgs, Option
from draftgate.engine.process.binary import BinaryInfo

TYPE_NAMES = {mainline: own for own, mainline in MAINLINE_NAMES.items()}
_PER_REQUEST = ("n_max", "n_min", "p_min")
# Mainline's flags of either era, and the key that each becomes.
_ANY_STAGES_KEYS = {"--draft-max": "n_max", "--draft-min": "n_min"}
_DRAFTER_KEYS = _ANY_STAGES_KEYS | {
    "--spec-draft-n-max": "n_max",
    "--spec-draft-n-min": "n_min",
    "--draft-p-min": "p_min",
}
_NGRAM_KEYS = {
    "size-n": "ngram_size_n",
    "n-match": "ngram_size_n",
    "size-m": "ngram_size_m",
    "min-hits": "ngram_min_hits",
    "n-max": "n_max",
    "n-min": "n_min",
}
_NGRAM_FLAG = re.compile(rf"--spec-(ngram[\w-]*?)-({'|'.join(_NGRAM_KEYS)})")
_SPEC_DEFAULT = "ngram-mod:ngram_size_n=24,n_min=48,n_max=64"


def to_stages(option: Option, args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
    """Mainline's flags become keys of the stages that they apply to."""
    if option.name == "--spec-default":
        return [Option("--spec-type", (_SPEC_DEFAULT,))]
    if option.name != "--spec-type" or not option.values:
        is_key = option.name in _DRAFTER_KEYS or _NGRAM_FLAG.fullmatch(option.name)
        return [] if is_key and not binary.accepts(option.flag) else None
    listed, _, keys = option.values[0].partition(":")
    kinds = [TYPE_NAMES.get(kind, kind) for kind in map(str.strip, listed.split(","))]
    kinds.sort(key=lambda kind: kind in MAINLINE_NAMES)  # an n-gram stage is first
    stages = [_stage(kind, [keys, *_keys_for(kind, keys, args, binary)]) for kind in kinds]
    return None if stages == [option.values[0]] else [Option(option.flag, (s,)) for s in stages]


def with_type(args: LlamaArgs, kind: str) -> LlamaArgs:
    named = args.where(lambda option: (option.name, option.values) != ("--spec-type", ("none",)))
    return named + LlamaArgs(["--spec-type", TYPE_NAMES.get(kind, kind)])


def per_request_settings(args: LlamaArgs) -> tuple[LlamaArgs, dict[str, str]]:
    """As in `eras`. A request's settings reach every stage, so a chain of stages takes none."""
    stages = args.values("--spec-type")
    if len(stages) != 1:
        return args, {}
    kind, _, keys = stages[0].partition(":")
    pairs = dict(pair.partition("=")[::2] for pair in keys.split(",") if pair)
    fixed = [f"{key}={value}" for key, value in pairs.items() if key not in _PER_REQUEST]
    launched = args.without("--spec-type") + LlamaArgs(["--spec-type", _stage(kind, fixed)])
    return launched, {key: pairs[key] for key in _PER_REQUEST if key in pairs}


def obeys(args: LlamaArgs, own: dict[str, str], asked: dict[str, float]) -> bool:
    """Whether a process launched so would act on these settings of a request."""
    if args.has("--spec-autotune") and "dflash" in args.spec_types():
        return False
    # A hybrid model refuses a draft longer than it has made room for.
    longest = own.get("n_max", "")
    return asked.get("n_max", 0) <= (int(longest) if longest.isdecimal() else 0)


def _stage(kind: str, keys: list[str]) -> str:
    return f"{kind}:{','.join(filter(None, keys))}".removesuffix(":")


def _keys_for(kind: str, written: str, args: LlamaArgs, binary: BinaryInfo) -> list[str]:
    keys = {}
    for option in args.options:
        if option.values and not binary.accepts(option.flag) and (key := _key(option.name, kind)):
            keys[key] = option.values[0]
    return [f"{key}={value}" for key, value in keys.items() if f"{key}=" not in written]


def _key(flag: str, kind: str) -> str | None:
    if kind == "none":
        return None
    if found := _NGRAM_FLAG.fullmatch(flag):
        applies = found[1] == kind or (found[1] == "ngram" and kind.startswith("ngram"))
        return _NGRAM_KEYS[found[2]] if applies else None
    return (_DRAFTER_KEYS if kind in MAINLINE_NAMES else _ANY_STAGES_KEYS).get(flag)
