"""Flags and values that the binary would refuse, or that do nothing."""

import re
from collections.abc import Iterator

from draftgate.config.schema import OFF
from draftgate.config.text import nearest
from draftgate.doctor.findings import Finding, error, warning
from draftgate.doctor.subject import Subject
from draftgate.engine.args.drafters import TYPES
from draftgate.engine.args.launch import Launch

_NEWER = "Use a newer llama.cpp, or the fork that this needs, as this profile's llama_server."


def check_arguments(subject: Subject) -> Iterator[Finding]:
    args = subject.args
    if not args.names_a_model():
        yield error("no-model", "The arguments name no model.", "Add -m FILE.gguf to args.")
    if (idle := args.speculative().without("--spec-type", "--no-spec-type")) and not args.drafts():
        yield warning(
            "no-speculation",
            f"{idle} does nothing: there is no drafter and no --spec-type.",
            "Add -md FILE.gguf or --spec-type, or remove it.",
        )
    own = subject.settings
    if subject.name != OFF and not (own.args or own.env or own.llama_server):
        cause = "The profile has no args of its own, so it runs as off does."
        yield warning("no-speculation", cause, "Add its speculative flags, or remove it.")
    if not (launch := subject.launch) or not subject.info.placeholders:
        return
    faults = [*_unknown_flags(launch), *_unknown_types(subject)]
    faults += [
        error("bad-value", f"{option.flag} has no value.", f"Write it as {option.flag} {wanted}.")
        for option in (args.options if launch.dialect.lists_every_flag else ())
        if (wanted := subject.info.placeholder(option.flag)) and not option.values
    ]
    yield from faults
    if faults or not subject.is_complete:
        return
    if said := launch.refusal():
        flag = re.search(r'argument "(-[\w-]+)"', said)
        placeholder = subject.info.placeholders.get(flag[1], "") if flag else ""
        yield error(
            "bad-value",
            f"llama-server refuses the arguments: {said}",
            f"Write it as {flag[1]} {placeholder}; its --help lists the values."
            if flag
            else "Correct or remove it. Quote a value that holds a space; switches take none.",
        )


def _unknown_flags(launch: Launch) -> Iterator[Finding]:
    for flag in launch.unknown_flags():
        close = nearest(flag, launch.info.placeholders, cutoff=0.5)
        fix = "Remove it, or name a build that has it in llama_server."
        yield error(
            "unknown-flag",
            f"{launch.program} does not know {flag}.",
            f"Did you mean {close}? Otherwise r{fix[1:]}" if close else fix,
        )


def _unknown_types(subject: Subject) -> Iterator[Finding]:
    known = subject.info.spec_types
    for kind in subject.args.spec_types() if known else ():
        if kind not in known:
            needs_a_newer_build = kind in TYPES and TYPES[kind].extends not in known
            close = None if needs_a_newer_build else nearest(kind, known, cutoff=0.4)
            yield error(
                "unknown-spec-type",
                f"{subject.binary} has no --spec-type {kind}. It has {', '.join(known)}.",
                f"Did you mean {close}?" if close else _NEWER,
            )
