"""Rewrites flags of another llama.cpp era for the binary at hand."""

import re
from collections.abc import Callable
from pathlib import Path

from draftgate.engine import flags
from draftgate.engine.binary import BinaryInfo
from draftgate.engine.drafters import PLAIN, drafter_type
from draftgate.engine.llama_args import LlamaArgs, Option

_SIZED_NGRAMS = ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
_NEW_NGRAM_FLAG = re.compile(r"--spec-(ngram-[\w-]+)-(size-n|size-m|min-hits|n-match|n-min|n-max)")
_OLD_NGRAM_FLAG = re.compile(r"--spec-ngram-(size-n|size-m|min-hits)")
_OLD_NAMES = {"n-match": "--spec-ngram-size-n", "n-min": "--draft-min", "n-max": "--draft-max"}
_OLD_SPEC_DEFAULT = "--spec-type ngram-mod --spec-ngram-size-n 24 --draft-min 48 --draft-max 64"
_RETIRED = ("--ctx-size-draft", "--spec-replace")
_LOAD_MODES = {
    "mmap": (),
    "none": ("--no-mmap",),
    "mmap+mlock": ("--mlock",),
    "mlock": ("--no-mmap", "--mlock"),
}

# What an option becomes: None where it stays, and no options where it has no counterpart.
Rewrite = list[Option] | None


def translate(
    args: LlamaArgs, binary: BinaryInfo, base_dir: Path | None = None
) -> tuple[LlamaArgs, list[str]]:
    """`args` are a model's and a profile's together. With `base_dir`, the drafter is read.

    A flag that has no translation stays, so that the binary itself names it.
    """
    if not binary.placeholders:
        return args, []
    notices: list[str] = []

    def apply(rule: Callable[[Option, LlamaArgs, BinaryInfo], Rewrite]) -> LlamaArgs:
        options: list[Option] = []
        for option in args.options:
            rewritten = rule(option, args, binary)
            options += [option] if rewritten is None else rewritten
            if rewritten:
                notices.append(f"{option} becomes {LlamaArgs.of(rewritten)} for this llama-server.")
            elif rewritten is not None:
                notices.append(f"{option} is left out: this llama-server has no use for it.")
        return LlamaArgs.of(options)

    args = apply(_respell)
    args = apply(_to_new_era if binary.knows("--spec-draft-n-max") else _to_old_era)
    args = apply(_load_mode)
    return _spell_out_type(args, binary, base_dir, notices), notices


def _respell(option: Option, _args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
    spelling = binary.spelling_of(option.flag) if option.flag else None
    if spelling is None:
        return None
    # --flash-attn was a switch before it took on, off or auto.
    was_switch = option.name == "--flash-attn" and binary.placeholders.get(spelling)
    values = option.values or (("on",) if was_switch else ())
    return None if Option(spelling, values) == option else [Option(spelling, values)]


def _to_new_era(option: Option, args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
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


def _to_old_era(option: Option, args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
    if not binary.knows("--draft-max"):
        return None
    # One kind at a time, and a draft model is not a kind. One that the binary lacks must fail.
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


def _load_mode(option: Option, args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
    if binary.knows(option.flag):
        return None
    if option.name == "--load-mode" and "".join(option.values) in _LOAD_MODES:
        return [Option(switch) for switch in _LOAD_MODES["".join(option.values)]]
    old = args.only("--mmap", "--no-mmap", "--mlock").options
    if option not in old or not binary.knows("--load-mode"):
        return None
    wanted = ("--no-mmap",) * (args.switch("--mmap") is False) + ("--mlock",) * args.has("--mlock")
    mode = next(mode for mode, switches in _LOAD_MODES.items() if switches == wanted)
    return [Option("--load-mode", (mode,))] if option is old[0] else []


def _spell_out_type(
    args: LlamaArgs, binary: BinaryInfo, base_dir: Path | None, notices: list[str]
) -> LlamaArgs:
    """Newer builds load a drafter that no --spec-type names, and then never use it."""
    kinds = args.spec_types()
    if not args.has(*flags.DRAFTER_SOURCES) or not all(k.startswith("ngram-") for k in kinds):
        return args
    kind = drafter_type(args, base_dir)
    if kind not in binary.spec_types:
        return args
    notices.append(f"--spec-type {kind} is added, since newer builds need it to use the drafter.")
    return args.without("--spec-type") + LlamaArgs(["--spec-type", ",".join([*kinds, kind])])
