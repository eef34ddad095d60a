"""Copies of a config's profiles with other draft lengths."""

from collections.abc import Sequence

from draftgate.config.schema import Config
from draftgate.engine.args import flags
from draftgate.engine.args.llama_args import LlamaArgs

_NGRAM_LENGTHS = {
    "ngram-simple": "--spec-ngram-simple-size-m",
    "ngram-map-k": "--spec-ngram-map-k-size-m",
    "ngram-map-k4v": "--spec-ngram-map-k4v-size-m",
    "ngram-mod": "--spec-ngram-mod-n-max",
}
_MOD_MINIMUM = 48  # llama-server discards a shorter ngram-mod draft unless told otherwise


def with_draft_lengths(config: Config, lengths: Sequence[int]) -> Config:
    """Add `NAME-nLENGTH` for each launched profile that drafts."""
    models = {
        n: m.model_copy(update={"profiles": dict(m.profiles)}) for n, m in config.models.items()
    }
    for model, name in config.launched():
        profile = config.models[model].profiles[name]
        for length in lengths:
            args = _with_length(profile.args, length) if profile.args.drafts() else None
            if args is not None:
                variant = profile.model_copy(update={"args": args})
                models[model].profiles.setdefault(f"{name}-n{length}", variant)
    return config.model_copy(update={"models": models})


def _with_length(args: LlamaArgs, length: int) -> LlamaArgs | None:
    """None where it has that length already, or none to set. New spellings suit either era."""
    kinds = args.draft_kinds()
    least = ["--spec-draft-n-min", "--draft-min"]
    if args.has(*flags.DRAFTER_SOURCES) or any(kind.startswith("draft-") for kind in kinds):
        spellings = ["--spec-draft-n-max", "--draft-max"]
    elif kind := next((kind for kind in kinds if kind in _NGRAM_LENGTHS), None):
        spellings = [_NGRAM_LENGTHS[kind], "--spec-ngram-size-m"]
        if kind == "ngram-mod":
            spellings[1], least[0] = "--draft-max", "--spec-ngram-mod-n-min"
    else:
        return None
    if length in map(args.integer, spellings):
        return None
    usual = _MOD_MINIMUM if "mod" in least[0] and not args.has("--draft-max") else 0
    minimum = next((n for n in map(args.integer, least) if n is not None), usual)
    changed = args.without(*spellings) + LlamaArgs([spellings[0], str(length)])
    if minimum > length or "mod" in least[0]:
        changed = changed.without(*least) + LlamaArgs([least[0], str(min(minimum, length))])
    return changed
