"""A llama-server command in router mode, as one command for each of its models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from draftgate.config.fields import expand_home, plain_args
from draftgate.config.server_command import ServerCommand
from draftgate.config.text import read_text
from draftgate.engine.args import router, variables
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.files.hub import cached_models
from draftgate.errors import ConfigError

MAX_MODELS = 256
MAX_PRESET_BYTES = 256 * 1024
MAX_SETTINGS = 500  # of one model


@dataclass
class Router:
    models: dict[str, LlamaArgs]
    env: dict[str, str] = field(repr=False)
    notices: list[str]
    top_keys: dict[str, object]
    preloaded: list[str]

    def commands(
        self, read: Callable[[LlamaArgs, dict[str, str]], ServerCommand]
    ) -> list[ServerCommand]:
        """One for each model, which `read` makes from its arguments and variables."""
        return [self._entry(read(args, self.env), name) for name, args in self.models.items()]

    def _entry(self, command: ServerCommand, section: str) -> ServerCommand:
        names = (section, router.listed_name(section), *command.aliases)
        return replace(
            command,
            aliases=list(dict.fromkeys(names)),
            is_entry=True,
            model_keys={} if section in self.preloaded else {"preload": False},
            top_keys=self.top_keys,
        )


def read_router(
    tokens: Sequence[str],
    env: Mapping[str, str],
    locate: Callable[[str], Path],
    read: Callable[[Path], str] = lambda path: read_text(path, MAX_PRESET_BYTES),
    *,
    sees_cache: bool = True,
) -> Router | None:
    """None for a command that is no router. `locate` finds a path that the command names."""
    own = plain_args(tokens)
    args = variables.lift_variables(own, env)[0]
    if args.names_a_model() or (own and not own.options[0].flag):
        return None
    cached = cached_models(env) if sees_cache else []
    if not (cached or args.has(*router.SOURCES)):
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
        models = router.models_of(read(path) if path else "", files, cached, own.without("--alias"))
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
    if not_kept := {o.name for m in models.values() for o in m.only(*router.NOT_KEPT).options}:
        notices.append(
            f"{', '.join(sorted(not_kept))}: left out, as draftgate has no such setting."
        )
    not_inherited = (*router.SOURCES, *router.SCHEDULING, "--alias")
    rest = {k: v for k, v in env.items() if variables.flag_for(k) not in not_inherited}
    preloaded = [name for name in served if router.loads_on_startup(models[name])]
    return Router(served, rest, notices, _top_keys(args), preloaded)


def _top_keys(args: LlamaArgs) -> dict[str, object]:
    most = args.integer("--models-max") if args.has("--models-max") else router.USUAL_MODELS_MAX
    if most is None:
        raise ConfigError("--models-max takes a number of models, or 0 for no limit. Give one.")
    keys: dict[str, object] = {"router": True} | ({"models_max": most} if most > 0 else {})
    return keys | ({"autoload": False} if args.switch("--models-autoload") is False else {})
