"""Rewrites a command that was written for another build, for the binary at hand."""

from collections.abc import Mapping
from pathlib import Path

from draftgate.engine.args import flags
from draftgate.engine.args.drafters import drafter_type, type_in_repository
from draftgate.engine.args.eras import Rewrite, Rule
from draftgate.engine.args.llama_args import LlamaArgs, Option
from draftgate.engine.dialects import dialect_of_binary
from draftgate.engine.process.binary import BinaryInfo

_LOAD_MODES = {
    "auto": (),
    "mmap": (),
    "none": ("--no-mmap",),
    "mmap+mlock": ("--mlock",),
    "mlock": ("--no-mmap", "--mlock"),
    "dio": ("--direct-io",),
}
_LOAD_SWITCHES = ("--mmap", "--no-mmap", "--mlock", "--direct-io", "--no-direct-io")


def translate(
    args: LlamaArgs,
    binary: BinaryInfo,
    base_dir: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> tuple[LlamaArgs, list[str]]:
    """`args` are a model's and a profile's together. With `base_dir`, the drafter is read.

    A flag that has no translation stays, so that the binary itself names it.
    """
    if not binary.placeholders:
        return args, []
    notices: list[str] = []
    dialect = dialect_of_binary(binary)

    def apply(rule: Rule) -> LlamaArgs:
        options: list[Option] = []
        for option in args.options:
            rewritten = rule(option, args, binary)
            options += [option] if rewritten is None else rewritten
            if rewritten:
                notices.append(f"{option} becomes {LlamaArgs.of(rewritten)} for this llama-server.")
            elif rewritten is not None:
                notices.append(f"{option} is left out: this llama-server has no such flag.")
        return LlamaArgs.of(options)

    args = apply(_respell)
    if kind := _missing_type(args, binary, base_dir, env or {}):
        args, name = dialect.with_type(args, kind), dialect.type_names.get(kind, kind)
        notices.append(
            f"--spec-type {name} is added, since newer builds need it to use the drafter."
        )
    args = apply(dialect.respell)
    args = apply(_load_mode)
    return args + _off_switch(args, binary), notices


def _respell(option: Option, _args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
    spelling = binary.spelling_of(option.flag) if option.flag else None
    if spelling is None:
        return None
    # --flash-attn was a switch before it took on, off or auto.
    was_switch = option.name == "--flash-attn" and binary.placeholder(spelling)
    values = option.values or (("on",) if was_switch else ())
    return None if Option(spelling, values) == option else [Option(spelling, values)]


def _load_mode(option: Option, args: LlamaArgs, binary: BinaryInfo) -> Rewrite:
    if binary.knows(option.flag):
        return None
    if option.name == "--load-mode" and "".join(option.values) in _LOAD_MODES:
        return [Option(switch) for switch in _LOAD_MODES["".join(option.values)]]
    old = args.only(*_LOAD_SWITCHES).options
    if option not in old or not binary.knows("--load-mode"):
        return None
    if args.switch("--direct-io"):
        mode = "dio"
    elif args.switch("--mmap") is False:
        mode = "mlock" if args.has("--mlock") else "none"
    else:
        mode = "mmap+mlock" if args.has("--mlock") else "mmap"
    return [Option("--load-mode", (mode,))] if option is old[0] else []


def _missing_type(
    args: LlamaArgs, binary: BinaryInfo, base_dir: Path | None, env: Mapping[str, str]
) -> str | None:
    """Newer builds load a drafter that no --spec-type names, and then never use it."""
    kinds, dialect = args.draft_kinds(), dialect_of_binary(binary)
    if not args.has(*flags.DRAFTER_SOURCES) or not all(k.startswith("ngram-") for k in kinds):
        return None
    kind: str | None = drafter_type(
        args, base_dir, prefers_head=dialect.finds_drafters, listed=binary.spec_types
    )
    if dialect.finds_drafters and args.has("--hf-repo-draft"):
        # Left alone, it looks for a drafter in the repository. Any type stops it from looking.
        kind = type_in_repository(args, env) or (kind if kinds else None)
    return kind if kind and dialect.type_names.get(kind, kind) in binary.spec_types else None


def _off_switch(args: LlamaArgs, binary: BinaryInfo) -> LlamaArgs:
    """What keeps a build that drafts by default from doing so."""
    unasked = binary.default_spec_types
    if args.drafts() or not unasked or args.has("--no-spec-type"):
        return LlamaArgs()
    if not binary.accepts("--no-spec-type"):
        return LlamaArgs([] if args.has("--spec-type") else ["--spec-type", "none"])
    values = [",".join(unasked)] if binary.placeholders["--no-spec-type"] else []
    return LlamaArgs(["--no-spec-type", *values])
