"""The models that llama-server's router mode would serve, each with its own arguments."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from draftgate.engine.args import flags, switches, variables
from draftgate.engine.args.config_ini import read_sections
from draftgate.engine.args.llama_args import LlamaArgs, Option

SOURCES = ("--models-preset", "--models-dir")
# These say which models the router lists, and when it loads and stops them. No backend takes them.
NOT_KEPT = ("--stop-timeout", "--dedup-cache-models")
SCHEDULING = (
    *("--models-max", "--models-autoload", "--no-models-autoload", "--load-on-startup"),
    *NOT_KEPT,
)
USUAL_MODELS_MAX = 4
_DRAFTER = ("mtp-", "dspark-", "dflash-")
_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+)?")

Layer = dict[str, Option | None]  # by setting. None: a switch that is turned off


def models_of(
    preset: str, files: Mapping[str, LlamaArgs], cached: Sequence[str], own: LlamaArgs
) -> dict[str, LlamaArgs]:
    """`files` are those of --models-dir, and `own` the router's arguments, which win.

    Raises ValueError for a malformed preset.
    """
    sections = {name: dict(_layer(keys)) for name, keys in read_sections(preset).items()}
    shared = sections.pop("*", {})
    if not sections["default"]:
        del sections["default"]
    overruled = list(map(_setting, (option.name for option in own.options)))
    models = {}
    listed = {listed_name(name) for name in sections}
    for name in {**sections, **files, **{name: None for name in cached if name not in listed}}:
        found: Layer = {option.name: option for option in files.get(name, LlamaArgs()).options}
        layer = shared | found | sections.get(name, {})
        args = LlamaArgs.of(o for setting, o in layer.items() if o and setting not in overruled)
        is_cached = name in cached and name not in sections
        if is_cached or (not args.names_a_model() and _REPOSITORY.fullmatch(name)):
            args = LlamaArgs(["--hf-repo", name]) + args.without(*flags.MODEL_SOURCES)
        models[name] = args + own
    return models


def loads_on_startup(args: LlamaArgs) -> bool:
    uses = args.only("--load-on-startup").options
    return bool(uses) and all(value.lower() in variables.TRUE for value in uses[-1].values)


def listed_name(section: str) -> str:
    """The router lists `user/repo:UD-Q4_K_XL` as `user/repo:Q4_K_XL`."""
    start, colon, tag = section.rpartition(":")
    return start + colon + re.split("[-.]", tag)[-1].upper() if colon else section


def files_in(folder: Path, written: str) -> dict[str, LlamaArgs]:
    """The models of --models-dir, with paths that start as it was `written`. Raises OSError."""
    models = {}
    for path in sorted(folder.iterdir()):
        files = sorted(path.glob("*.gguf")) if path.is_dir() else [path] * (path.suffix == ".gguf")
        found: dict[str, str] = {}
        for file in files:
            flag = "--model-draft" if file.name.startswith(_DRAFTER) else "--model"
            flag = "--mmproj" if "mmproj" in file.name else flag
            found.setdefault(flag, f"{written.rstrip('/')}/{file.relative_to(folder).as_posix()}")
        if "--model" in found:
            options = (Option(flag, (name,)) for flag, name in sorted(found.items(), reverse=True))
            models[path.name if path.is_dir() else path.stem] = LlamaArgs.of(options)
    return models


def _layer(keys: Mapping[str, str]) -> Iterator[tuple[str, Option | None]]:
    for key, value in keys.items():
        name = key.lstrip("-") if f"-{key}" in flags.ALL_SPELLINGS else key.lstrip("-").lower()
        flag = variables.flag_for(key) or flags.canonical(f"--{name}")
        flag = "--hf-token" if key == "HF_TOKEN" else flag
        if name != "version":
            yield _setting(flag), _option(flag, value)


def _setting(flag: str) -> str:
    """One name for a switch and its twin."""
    if flag == "--no-mmproj":
        return "--mmproj-auto"
    return flags.negation(flag) if flags.negation(flag) in switches.TWO_WAY else flag


def _option(flag: str, value: str) -> Option | None:
    # A flag of a later build that is set to true or false is taken for a switch.
    is_boolean = value.lower() in ("true", "false") and flag not in switches.ON_OFF_OR_AUTO
    if switches.most_values(flag) and not is_boolean:
        return Option(flag, (value,))
    if value.lower() not in variables.FALSE:
        return Option(flag)
    if flag in switches.TWO_WAY:
        return Option(flags.negation(flag))
    return Option(_setting(flag)) if _setting(flag) in switches.TWO_WAY else None
