"""One llama-server command, split into what the gateway takes over and what its backends get."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from draftgate.config import fields, values
from draftgate.engine.args import flags, router
from draftgate.engine.args.answers import answer_settings
from draftgate.engine.args.llama_args import LlamaArgs, Option
from draftgate.engine.args.variables import lift_variables
from draftgate.errors import ConfigError

T = TypeVar("T")

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
# Programs that run the command after them. The first kind decides where and how it runs.
PLACING_WRAPPERS = ("taskset", "numactl", "nice", "chrt", "ionice", "caffeinate")
WRAPPERS = (
    *PLACING_WRAPPERS,
    "sudo",
    "nohup",
    "setsid",
    "time",
    "exec",
    "env",
    "stdbuf",
    "start",
    "call",
)

_NEEDS_ONE_VALUE = (
    *flags.MODEL_SOURCES,
    "--host",
    "--port",
    "--alias",
    "--api-key",
    "--api-key-file",
)
_CHANGED = {
    "--slot-save-path": "--slot-save-path is left out: the gateway moves slots itself, in "
    "state_dir, and clients cannot reach them.",
    "--reuse-port": "--reuse-port is left out: the gateway keeps its port to itself.",
    "--metrics": "/metrics serves draftgate's metrics, whose names differ from llama-server's.",
}


@dataclass(frozen=True)
class ServerCommand:
    binary: str | None  # None: the default
    args: LlamaArgs
    env: Mapping[str, str] = field(repr=False)
    host: str | None
    port: int | None
    aliases: Sequence[str]
    keys: Sequence[str] = field(repr=False)
    key_files: Sequence[str]
    notices: Sequence[str]
    usual_port: tuple[int, str] | None = None  # with no --port, and whose default that is
    is_entry: bool = False  # of a file that lists models, so it stays a model of its own
    # What a router or llama-swap did with it, as keys of its model and of the whole config.
    model_keys: Mapping[str, object] = field(default_factory=dict)
    top_keys: Mapping[str, object] = field(default_factory=dict)
    taken_over: LlamaArgs = field(default_factory=LlamaArgs)  # the flags that the gateway acts on

    @property
    def answers(self) -> dict[str, object]:
        """Equal for commands that may be profiles of one model."""
        return answer_settings(self.args, self.env)

    @property
    def weights(self) -> tuple[str | None, ...]:
        """Equal for commands that load the same model."""
        return tuple(map(self.args.value, (*flags.MODEL_SOURCES, "--hf-file")))

    @property
    def default_name(self) -> str:
        """What llama-server would call the model if it had no alias."""
        if repository := self.args.value("--hf-repo") or self.args.value("--docker-repo"):
            return repository
        path = self.args.value("--model") or (self.args.value("--model-url") or "").split("?")[0]
        file = re.split(r"[/\\]", path)[-1].strip()
        return re.sub(r"[\ud800-\udfff]", "_", file) or "model"  # bytes that are not UTF-8

    def read_keys(self, cwd: Path) -> list[str]:
        in_files = (key for name in self.key_files for key in fields.read_key_file(cwd / name))
        return [*self.keys, *in_files]


def program_name(word: str) -> str:
    return re.split(r"[/\\]", word)[-1].lower().removesuffix(".exe")


def read_command(
    binary: str | None,
    tokens: Sequence[str],
    env: Mapping[str, str],
    beneath: LlamaArgs | None = None,
) -> ServerCommand:
    """Raises ConfigError for what the gateway cannot honour, rather than drop it.

    Flags and variables win over the settings `beneath` them.
    """
    written = fields.plain_args(tokens)
    if written and not written.options[0].flag:
        raise ConfigError(
            f"expected a flag such as -m after {binary}. The command starts with the "
            "llama-server binary; quote its path if that holds a space."
        )
    args, rest = lift_variables(written, env)
    if beneath:
        kept = beneath.where(lambda o: o.name in flags.REPEATABLE or args.switch(o.flag) is None)
        args = kept + args
    # A server that is given a model is no router, and ignores a router's flags.
    for_a_router = (*router.SOURCES, *router.SCHEDULING) if args.names_a_model() else ()
    ignored, args = args.only(*for_a_router), args.without(*for_a_router)
    for option in args.options:
        _check(option, "" if written.has(option.flag) else ", set by a LLAMA_* variable,")
    if not args.names_a_model():
        raise ConfigError("the command names no model. Add -m FILE.gguf or -hf USER/REPOSITORY.")
    hosts, port = args.value("--host"), args.value("--port")
    return ServerCommand(
        binary=binary,
        args=args.without(*flags.GATEWAY_OWNED, "--alias"),
        taken_over=args.only(*flags.GATEWAY_OWNED),
        env=rest,
        host=None if hosts is None else _read("--host", _parse_hosts, hosts),
        port=None if port is None else _read("--port", values.parse_port, port),
        aliases=_listed(args, "--alias"),
        keys=[_read("--api-key", fields.read_key, key) for key in _listed(args, "--api-key")],
        key_files=[fields.expand_home(name) for name in args.values("--api-key-file")],
        notices=[notice for flag, notice in _CHANGED.items() if args.has(flag)]
        + [f"{o.flag} is left out: it does nothing beside a model." for o in ignored.options],
    )


def _check(option: Option, origin: str) -> None:
    if option.name in flags.UNSUPPORTED:
        reason = flags.UNSUPPORTED[option.name]
        raise ConfigError(f"{option.flag}{origin} cannot be honoured: {reason}.")
    if option.name in _NEEDS_ONE_VALUE and len(option.values) != 1:
        fix = "Quote a value that holds a space" if option.values else "Add it"
        raise ConfigError(f"{option.flag} takes one value, and has {len(option.values)}. {fix}.")


def _listed(args: LlamaArgs, flag: str) -> list[str]:
    items = (item.strip() for value in args.values(flag) for item in value.split(","))
    return list(dict.fromkeys(filter(None, items)))


def _read(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}.") from None


def _parse_hosts(hosts: str) -> str:
    if any(host.strip().endswith(".sock") for host in hosts.split(",")):
        raise ValueError("draftgate listens on TCP, not a UNIX socket. Give an address")
    return values.parse_hosts(hosts)
