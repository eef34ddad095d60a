"""A llama-server command in router mode, as one command for each of its models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftgate.config.fields import expand_home, plain_dashes
from draftgate.config.server_command import ServerCommand
from draftgate.config.text import read_text
from draftgate.engine.args import router, variables
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.errors import ConfigError

MAX_MODELS = 256
MAX_PRESET_BYTES = 256 * 1024
MAX_SETTINGS = 500  # of one model


@dataclass
class Router:
    models: dict[str, LlamaArgs]
    env: dict[str, str] = field(repr=False)
    notices: list[str]


def read_router(
    tokens: Sequence[str],
    env: Mapping[str, str],
    locate: Callable[[str], Path],
    read: Callable[[Path], str] = lambda path: read_text(path, MAX_PRESET_BYTES),
) -> Router | None:
    """None for a command that is no router. `locate` finds a path that the command names."""
    own = LlamaArgs(map(plain_dashes, tokens))
    args = variables.lift_variables(own, env)[0]
    if not args.has(*router.SOURCES) or args.names_a_model():
        return None
    preset, folder = map(args.value, router.SOURCES)
    path = locate(expand_home(preset)) if preset else None
    files, notices = {}, []
    if folder:
        try:
            files = router.files_in(locate(expand_home(folder)), folder)
        except OSError as error:
            cause = f"--models-dir cannot be read at {locate(folder)}: {error.strerror}"
            if path is None:
                raise ConfigError(f"{cause}. Correct the path.") from None
            notices.append(f"warning: {cause}. Only the preset's models are served.")
    try:
        models = router.models_of(read(path) if path else "", files, own.without("--alias"))
    except ValueError as error:
        raise ConfigError(f"{path}: {error}. Correct it.") from None
    if len(models) > MAX_MODELS or any(len(m.options) > MAX_SETTINGS for m in models.values()):
        raise ConfigError(
            f"there are over {MAX_MODELS} models, or {MAX_SETTINGS} settings in one. Use fewer."
        )
    # The router gives each model an address itself, whatever the preset says.
    address = own.only("--host", "--port")
    left_out = (*router.SOURCES, *router.SCHEDULING, "--host", "--port")
    served = {n: m.without(*left_out) + address for n, m in models.items() if m.names_a_model()}
    if not served:
        raise ConfigError(
            f"{path or folder or 'the router'} names no model. "
            "Give a section `model = FILE.gguf`, or --models-dir a folder of GGUF files."
        )
    notices += [
        f"warning: [{name}] is left out: it names no model, and there is no such file in a "
        "--models-dir."
        for name in models
        if name not in served
    ]
    scheduling = {o.name for m in models.values() for o in m.only(*router.SCHEDULING).options}
    if scheduling:
        notices.append(
            f"{', '.join(sorted(scheduling))}: left out. draftgate loads a model when it is asked "
            "for, and keeps as many as fit in `memory`."
        )
    not_inherited = (*router.SOURCES, *router.SCHEDULING, "--alias")
    rest = {k: v for k, v in env.items() if variables.flag_for(k) not in not_inherited}
    return Router(served, rest, notices)


def as_entry(command: ServerCommand, section: str) -> ServerCommand:
    names = (section, router.listed_name(section), *command.aliases)
    return replace(command, aliases=list(dict.fromkeys(names)), is_entry=True)
