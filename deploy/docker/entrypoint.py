"""`draftgate` inside the container: adds the model and the key that .env names or leaves out."""

import json
import os
import secrets
import sys
import tempfile
from collections.abc import MutableMapping
from dataclasses import dataclass
from pathlib import Path

from draftgate.config.command import config_from_command
from draftgate.config.load import load_config
from draftgate.config.schema import Config
from draftgate.config.values import split_arguments
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.errors import ConfigError, DraftgateError

Environment = MutableMapping[str, str]

KEYS = "DRAFTGATE_API_KEYS"
DEFAULT_MODEL = "135m-q8"
# Where the config has no key yet, the container's own address would be refused.
ON_LOOPBACK = {"DRAFTGATE_LISTEN": "127.0.0.1:8080"}


@dataclass(frozen=True)
class Source:
    """What to serve: a config file, or else a llama-server command."""

    file: Path | None = None
    command: tuple[str, ...] = ()

    def arguments(self, verb: str, options: list[str]) -> list[str]:
        if self.file:
            return [verb, *options, "--config", str(self.file)]
        return ["run" if verb == "serve" else verb, *options, *self.command]

    def load(self, environ: Environment) -> Config:
        if self.file:
            return load_config(self.file, environ={**environ, **ON_LOOPBACK})
        return config_from_command(self.command, {**environ, **ON_LOOPBACK}, Path.cwd())[0]


def say(message: str) -> None:
    print(f"draftgate: {message}", file=sys.stderr, flush=True)


def choose_source(environ: Environment) -> Source:
    model, args, config = (
        environ.get(name, "").strip() for name in ("MODEL", "MODEL_ARGS", "CONFIG_FILE")
    )
    if environ.get("ATTACH_URL"):
        return Source(file=attached_config(environ))
    if config and (model or args):
        raise ConfigError("CONFIG_FILE is set beside MODEL or MODEL_ARGS. Keep one in .env.")
    if config:
        return Source(file=mounted("CONFIG_FILE", config))
    if not (model or args) and Path("draftgate.yaml").exists():
        return Source(file=Path("draftgate.yaml").absolute())
    return Source(command=server_command(model, args))


def mounted(variable: str, name: str) -> Path:
    if not os.access(name, os.R_OK):
        raise ConfigError(
            f"cannot read {variable}={name}. Give a path inside MODELS_DIR, "
            "to a file that all users may read."
        )
    return Path(name).absolute()


def server_command(model: str, text: str) -> tuple[str, ...]:
    try:
        words = split_arguments(text)
    except ValueError:
        raise ConfigError("a quote in MODEL_ARGS is never closed. Close it.") from None
    # A whole command may be pasted. Its program and address are the container's to choose.
    if words and "llama-server" in words[0]:
        del words[0]
    args = LlamaArgs(words).without("--host", "--port")
    if model:
        args = LlamaArgs(["-m", str(mounted("MODEL", model))]) + args
    if not args.names_a_model():
        say("no model is named, so a small one is served. Name yours as MODEL in .env.")
        args = LlamaArgs(["-m", str(default_model())]) + args
    return ("llama-server", *args.tokens)


def default_model() -> Path:
    from rich.console import Console

    from draftgate.demo.cache import cache_folder
    from draftgate.demo.models import MODELS, fetch_model

    return fetch_model(MODELS[DEFAULT_MODEL], cache_folder(), Console(stderr=True))


def attached_config(environ: Environment) -> Path:
    name = environ.get("ATTACH_MODEL") or "attached"
    profile = {
        "url": environ["ATTACH_URL"],
        "model": environ.get("ATTACH_MODEL") or None,
        "api_key": environ.get("ATTACH_API_KEY") or None,
    }
    path = Path(tempfile.gettempdir(), "draftgate-attach.yaml")
    write(path, json.dumps({"models": {name: {"profiles": {"attached": profile}}}}), 0o600)
    return path


def write(path: Path, text: str, mode: int) -> None:
    """All at once, since Prometheus may be reading."""
    try:
        descriptor, partial = tempfile.mkstemp(dir=path.parent)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text + "\n")
        Path(partial).chmod(mode)
        Path(partial).replace(path)
    except OSError as error:
        raise DraftgateError(
            f"cannot write {path}: {error.strerror}. Mount a volume there that this user may write."
        ) from error


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip() if path.exists() else ""


def settle_key(config: Config, environ: Environment, folder: Path) -> str:
    """A key that the gateway will accept. With none set, one is made and kept."""
    if config.api_keys:
        return config.api_keys[0]
    if config.allow_anonymous:
        return "anonymous"
    file = folder / "api-key"
    if not read(file):
        write(file, f"dg-{secrets.token_urlsafe(24)}", 0o600)
    say(f"no API key is set, so one was made. To see it: docker compose exec draftgate cat {file}")
    environ[KEYS] = read(file)
    return environ[KEYS]


def prepare(arguments: list[str], environ: Environment, secrets_folder: Path) -> list[str]:
    """Draftgate's arguments. `environ` is changed to go with them."""
    verb, *options = arguments or ["serve"]
    in_use = secrets_folder / "scrape-key"
    if verb in ("status", "unload", "tune") and not environ.get(KEYS):
        environ[KEYS] = json.dumps([read(in_use)]) if read(in_use) else ""
    names_its_own = any(
        word.partition("=")[0] in ("--config", "--url", "--help") or "llama-server" in word
        for word in options
    )
    if verb not in ("serve", "doctor", "tune") or names_its_own:
        return arguments
    source = choose_source(environ)
    if verb == "serve":
        for name in environ.get("LEFT_OUT", "").split():
            say(f"{name} in .env is left out: the container sets that itself.")
        write(in_use, settle_key(source.load(environ), environ, secrets_folder), 0o640)
    else:
        environ.update(ON_LOOPBACK)
    return source.arguments(verb, options)


def main() -> None:
    try:
        arguments = prepare(sys.argv[1:], os.environ, Path("/secrets"))
    except DraftgateError as error:
        say(str(error))
        sys.exit(error.exit_code)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "draftgate", *arguments])


if __name__ == "__main__":
    main()
