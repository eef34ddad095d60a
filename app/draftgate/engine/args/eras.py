"""Translates between mainline's two ways to spell speculation, before and after b9109."""

import re
from collections.abc import Callable

from draftgate.engine.args import flags
from draftgate.engine.args.drafters import PLAIN
from draftgate.engine.args.llama_args import LlamaArgs, Option
from draftgate.engine.process.binary import BinaryInfo

_SIZED_NGRAMS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
_NEW_NGRAM_FLAG = re.compile(r"--spec-(ngram-[\w-]+)-(size-n|size-m|min-hits|n-match|n-min|n-max)")
_OLD_NGRAM_FLAG = re.compile(r"--spec-ngram-(size-n|size-m|min-hits)")
_OLD_NAMES = {"n-match": "--spec-ngram-size-n", "n-min": "--draft-min", "n-max": "--draft-max"}
_OLD_SPEC_DEFAULT = "--spec-type ngram-mod --spec-ngram-size-n 24 --draft-min 48 --draft-max 64"
_RETIRED = ("--ctx-size-draft", "--spec-replace")
# Flags that a binary with the toggle takes per request, and their names there.
_PER_REQUEST = {"--draft-max": "n_max", "--draft-min": "n_min", "--draft-p-min": "p_min"}

# What an option becomes: None where it stays, and no options where it has no counterpart.
Rewrite = list[Option] | None
Rule = Callable[[Option, LlamaArgs, BinaryInfo], Rewrite]


def per_request_settings(args: LlamaArgs) -> tuple[LlamaArgs, dict[str, str]]:
    """What is fixed at launch, and what a request could set instead."""
    values = {name: args.value(flag) for flag, name in _PER_REQUEST.items()}
    return args.without(*_PER_REQUEST), {k: v for k, v in values.items() if v is not None}


def with_type(args: LlamaArgs, kind: str) -> LlamaArgs:
    kinds = ",".join([*args.spec_types(), kind])
    return args.without("--spec-type") + LlamaArgs(["--spec-type", kinds])


def to_new_era(option: Option, args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
    if binary.knows(option.flag):
        return None
    kinds = args.spec_types()
    if option.name in ("--draft-max", "--draft-min"):
        end = option.name.removeprefix("--draft")
        for_mod = [Option(f"--spec-ngram-mod-n{end}", option.values)] * ("ngram-mod" in kinds)
        if for_mod and end == "-max" and not args.has("--draft-min", "--spec-ngram-mod-n-min"):
            # The old minimum was 0. The new one, 48, would discard every shorter draft.
            for_mod.append(Option("--spec-ngram-mod-n-min", ("0",)))
        if kinds == ["ngram-mod"] and not args.has(*flags.DRAFTER_SOURCES):
            return for_mod
        return [Option(f"--spec-draft-n{end}", option.values), *for_mod]
    if match := _OLD_NGRAM_FLAG.fullmatch(option.name):
        names = [f"--spec-{kind}-{match[1]}" for kind in kinds if kind in _SIZED_NGRAMS]
        if "ngram-mod" in kinds and match[1] == "size-n":
            names.append("--spec-ngram-mod-n-match")
        return [Option(name, option.values) for name in names]
    return [] if option.name in _RETIRED else None


def to_old_era(option: Option, args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
    if not binary.knows("--draft-max"):
        return None
    # Old builds take one kind, and none for a draft model. An unknown kind is kept, to fail.
    kinds = [kind for kind in args.spec_types() if kind != PLAIN]
    kind = min(kinds, key=lambda kind: kind in binary.spec_types, default=None)
    if option.name == "--spec-type":
        named = ",".join(option.values).split(",")
        if named == [kind] or (named == ["none"] and kind is None):
            return None
        return [Option(option.flag, (kind,))] if kind and kind in named else []
    if binary.knows(option.flag):
        return None
    if option.name in ("--spec-draft-n-max", "--spec-draft-n-min"):
        return [Option(_OLD_NAMES[option.name[-5:]], option.values)]
    if match := _NEW_NGRAM_FLAG.fullmatch(option.name):
        name = _OLD_NAMES.get(match[2], f"--spec-ngram-{match[2]}")
        return [Option(name, option.values)] if match[1] == kind else []
    if option.name == "--spec-default":
        return list(LlamaArgs(_OLD_SPEC_DEFAULT.split()).options)
    return None
