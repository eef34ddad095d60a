"""Whether a drafter suits its model and its flags."""

from collections.abc import Iterator, Sequence

from draftgate.config.text import printable
from draftgate.doctor.findings import Finding, error, gib, note, warning
from draftgate.doctor.speed import bytes_per_token
from draftgate.doctor.subject import Subject
from draftgate.drafters.discovery import find_drafters
from draftgate.drafters.target import Target
from draftgate.engine.args import drafters, flags
from draftgate.engine.args.drafters import DSPARK, MTP, PLAIN, TYPES, has_mtp_head
from draftgate.engine.args.speculation import Drafter
from draftgate.engine.args.translation import translate
from draftgate.engine.files.gguf import Gguf
from draftgate.engine.files.hub import COMPANIONS, with_cached_files

_KINDS = {kind: row.title for kind, row in TYPES.items()}
_NO_WEIGHTS = ("ngram-", "suffix")
_SAME_MODEL = "Use a drafter that was made for this very model and size."


def check_drafter(subject: Subject) -> Iterator[Finding]:
    named = [kind for kind in subject.written.draft_kinds() if not kind.startswith(_NO_WEIGHTS)]
    if not subject.args.has(*flags.DRAFTER_SOURCES):
        yield from _without_a_drafter(subject, named)
        return
    finds = subject.dialect.finds_drafters
    args = with_cached_files(subject.args, subject.env)
    kind = drafters.drafter_type(args, subject.cwd, prefers_head=finds and not named)
    is_found = finds and not subject.written.spec_types() and kind != "draft-eagle3"
    if kind != PLAIN and not named and not is_found:
        yield _type_is_missing(subject, kind)
    if subject.drafter is None:
        return
    yield from _wrong_type(subject.drafter, kind, named)
    yield from _draft_length(subject, subject.drafter, kind)
    if subject.drafter.foreign_layout:
        yield note(
            "needs-fork",
            "The drafter has tensor types that upstream llama.cpp does not.",
            "Check that this profile's llama_server is the fork it was made for; --start tries it.",
        )
    if subject.target is not None:
        yield from _vocabulary(subject, subject.target, subject.drafter)
        yield from _shape(subject.target, subject.drafter, kind)
        yield from _trained_context(subject, subject.target, subject.drafter)


def check_unused(subjects: Sequence[Subject], *, searches: bool) -> Iterator[Finding]:
    """`subjects` are one model's."""
    first = subjects[0] if subjects else None
    if first is None or first.target is None or not first.args.generates():
        return
    in_use = {s.drafter.files[0].resolve() for s in subjects if s.drafter}
    uses_head = any(MTP in s.args.draft_kinds() and not s.drafter for s in subjects)
    target = Target.of([s.args for s in subjects], first.env, first.cwd, first.info)
    found = find_drafters(target)
    for line in found.advice():
        cause, _, fix = line.rpartition(". ")
        yield note("better-drafter", f"{cause}.", fix)
    for drafter in found.to_try():
        file = drafter.path
        if file.resolve() in in_use if file else uses_head:
            continue
        args = Drafter.of(drafter.kind, file).spelled(None, 0, chained=False)
        spelled = translate(args, first.info)[0]
        subject = f"{printable(file.name)} is" if file else "The model's file has"
        yield note(
            "unused-drafter",
            f"{subject} {_KINDS[drafter.kind]} that no profile uses.",
            f"draftgate will try it when idle. To use it from the start, add {spelled}."
            if searches
            else f"Set search: true on the model, or add a profile with {spelled}.",
        )


def _without_a_drafter(subject: Subject, named: list[str]) -> Iterator[Finding]:
    if subject.dialect.finds_drafters and subject.args.has("--hf-repo"):
        named = [kind for kind in named if kind not in COMPANIONS]  # they come with the model
    for kind in named:
        if kind in _KINDS and kind != MTP:
            cause = f"--spec-type {kind} needs {_KINDS[kind]}, and none is named."
            yield error("no-drafter", cause, "Add -md FILE.gguf to this profile.")
        elif kind == MTP and subject.target and not has_mtp_head(subject.target):
            cause = "--spec-type draft-mtp needs an MTP head, and the model's file has none."
            yield error("no-drafter", cause, "Use a GGUF that keeps it, or name one with -md.")


def _type_is_missing(subject: Subject, kind: str) -> Finding:
    if (name := subject.dialect.type_names.get(kind, kind)) in subject.info.spec_types:
        fix = f"Add --spec-type {name}. draftgate does so at launch, going by the file."
    else:
        fix = f"Add --spec-type {kind}, and use a llama-server that has that type."
    return warning(
        "missing-spec-type",
        f"The drafter is {_KINDS[kind]} and has no --spec-type, so llama-server would silently "
        "run it as a plain draft model, or not at all.",
        fix,
    )


def _wrong_type(drafter: Gguf, kind: str, named: list[str]) -> Iterator[Finding]:
    # DSpark extends DFlash, and their headers cannot always be told apart.
    alike = {kind for kind, row in TYPES.items() if row.anchors is not None}
    fits = alike if kind in alike else {kind} | ({MTP} if has_mtp_head(drafter) else set())
    if drafter.architecture == "clip" or "bert" in drafter.architecture:
        yield error(
            "drafter-architecture",
            f"The drafter's architecture is {drafter.architecture}, which generates no text.",
            "Name a draft model with -md. A vision projector goes after --mmproj.",
        )
    elif named and set(named) <= set(_KINDS) and not fits & set(named):
        yield warning(
            "drafter-architecture",
            f"--spec-type is {','.join(named)}, but by its architecture "
            f"({drafter.architecture}) the drafter is {_KINDS[kind]}.",
            f"Write --spec-type {kind}, or name another drafter.",
        )


def _draft_length(subject: Subject, drafter: Gguf, kind: str) -> Iterator[Finding]:
    flag = "--spec-draft-n-max" if subject.args.has("--spec-draft-n-max") else "--draft-max"
    length = subject.args.integer(flag) or 0
    is_dspark = kind != PLAIN and DSPARK in subject.args.draft_kinds()
    most = drafters.longest_draft(drafter, DSPARK if is_dspark else kind)
    if most and most < length:
        yield warning(
            "draft-length",
            f"The draft length is {length}, but the drafter's block size allows {most}. "
            "Builds cut a longer one short, or abort.",
            f"Write {flag} {most}, or less.",
        )


def _vocabulary(subject: Subject, target: Gguf, drafter: Gguf) -> Iterator[Finding]:
    ours, theirs = target.vocabulary, drafter.vocabulary
    if ours.size and theirs.size and not ours.suits(theirs):
        # Older builds translate each draft through text, slowly. Newer ones do not draft.
        level = warning if subject.info.knows("--spec-replace") else error
        sizes = f"{theirs.size:,} tokens against {ours.size:,}"
        yield level(
            "drafter-vocabulary",
            "The drafter's vocabulary is not the model's: "
            f"{sizes if ours.size != theirs.size else 'its tokens differ'}.",
            "Use a drafter of the model's own family, or --spec-type ngram-simple.",
        )


def _shape(target: Gguf, drafter: Gguf, kind: str) -> Iterator[Finding]:
    if kind == PLAIN:
        if 2 * bytes_per_token(drafter) > bytes_per_token(target) > 0:
            yield note(
                "large-drafter",
                f"For each token the drafter reads {gib(bytes_per_token(drafter))} and the model "
                f"{gib(bytes_per_token(target))}, which leaves little to gain.",
                "Try a smaller drafter, or --spec-type ngram-simple.",
            )
        return
    # These read the model's hidden states, so they fit one model only.
    own_width = drafter.number("embedding_length") if kind.startswith("draft-d") else 0
    width = drafter.number("target_hidden_size", own_width)
    layers, reads = target.number("block_count"), drafter.number("target_layers")
    if width and (actual := target.number("embedding_length", width)) != width:
        cause = f"The drafter's architecture is for a model {width} wide, and this one is {actual}."
        yield error("drafter-architecture", cause, _SAME_MODEL)
    elif 0 < layers < reads:
        cause = f"The drafter's architecture reads layer {reads}, and the model has {layers}."
        yield error("drafter-architecture", cause, _SAME_MODEL)


def _trained_context(subject: Subject, target: Gguf, drafter: Gguf) -> Iterator[Finding]:
    args, trained = subject.args, drafter.number("context_length")
    context = args.context_per_request(args.integer("-c") or target.number("context_length"))
    allowed = subject.settings.max_context or context
    reach = min(context, allowed, target.number("context_length", context))
    if 0 < trained < reach:
        yield warning(
            "drafter-context",
            f"The drafter was trained on a context of {trained:,} tokens, and requests can reach "
            f"{reach:,}. Past its limit few drafts are accepted, and speed can collapse.",
            f"Set max_context: {trained} on this profile, or let the gateway find the cliff.",
        )
