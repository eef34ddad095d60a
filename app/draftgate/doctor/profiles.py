"""What a model's profiles differ in, and whether a cache can move between them."""

from collections.abc import Iterator, Sequence

from draftgate.doctor.findings import Finding, note, warning
from draftgate.doctor.subject import Subject
from draftgate.engine.args import answers, variables
from draftgate.engine.files.gguf import Gguf
from draftgate.pool.models.plan import cache_layout_of

REREAD = "a conversation that changes profile has its prompt read again"


def check_answers(differing: Sequence[str]) -> Iterator[Finding]:
    if differing:
        yield warning(
            "answers-differ",
            f"The profiles differ in {', '.join(differing)}, so an answer depends on where it "
            "is routed.",
            "Give each setting a model of its own, or move it to the model's args.",
        )


def check_profiles(subjects: Sequence[Subject], handoff: bool) -> Iterator[Finding]:
    """`subjects` are one model's."""
    if len(subjects) < 2:
        return
    differing = answers.differing([each.args.non_speculative().as_dict() for each in subjects])
    if extras := list(_extras(subjects, differing)):
        yield warning(
            "profiles-differ",
            f"The profiles differ in more than speculation: {'; '.join(extras)}. "
            "That is a likely cause of a difference in speed.",
            "Move these settings to the model, unless a drafter needs them.",
        )
    if handoff:
        yield from _obstacles(subjects, differing)


def _extras(subjects: Sequence[Subject], differing: list[str]) -> Iterator[str]:
    binaries = {subject.binary for subject in subjects} - {None}
    for subject in subjects:
        own = list(map(str, subject.args.only(*differing).options))
        own += [
            f"the variable {name}"
            for name, value in subject.env.items()
            if not variables.is_speculative(name)
            and any(s.env.get(name) != value for s in subjects)
        ]
        own += [f"the binary {subject.binary}"] if len(binaries) > 1 and subject.binary else []
        if own:
            yield f"{subject.name} has {', '.join(own)}"


def _obstacles(subjects: Sequence[Subject], differing: list[str]) -> Iterator[Finding]:
    layouts = {f: {cache_layout_of(s.args.only(f), s.cwd) for s in subjects} for f in differing}
    unequal = [flag for flag, found in layouts.items() if len(found) > 1]
    unequal += ["the binary"] * (len({subject.binary for subject in subjects} - {None}) > 1)
    if unequal:
        yield warning(
            "handoff-blocked",
            f"Hand-off needs profiles to agree on {', '.join(unequal)}. As it is, {REREAD}.",
            "Give every profile the same, in the model's args.",
        )
    for subject in subjects:
        args = subject.args
        needs_slots = args.integer("--parallel") != 1
        for flag in ("--no-cache-prompt", *["--no-slots"] * needs_slots):
            if args.switch(flag):
                cause = f"{flag} prevents hand-off, so {REREAD}."
                yield warning("handoff-blocked", cause, "Remove it.")
        if args.has("--mmproj"):
            cause = "With --mmproj, older builds refuse to save a slot, which prevents hand-off."
            yield note("handoff-doubtful", cause, "`draftgate doctor --start` tests this build.")
        if subject.target and (kind := _checkpointed(subject.target)):
            yield note(
                "handoff-doubtful",
                f"On many builds, the cache of a {kind} model does not survive a hand-off.",
                "`draftgate doctor --start` tests it. Without hand-off, the first turn decides.",
            )


def _checkpointed(model: Gguf) -> str | None:
    if model.number("ssm.state_size") or model.number("shortconv.l_cache"):
        return "hybrid"
    return "sliding-window" if model.number("attention.sliding_window") else None
