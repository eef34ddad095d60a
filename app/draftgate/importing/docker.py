"""A `docker run` line as the same server run on the host."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from draftgate.config.server_command import program_name
from draftgate.config.text import read_text
from draftgate.engine.binary import SUBCOMMANDS
from draftgate.engine.llama_args import LlamaArgs
from draftgate.importing.invocation import Invocation, join_path
from draftgate.importing.scope import Scope

_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|init|privileged|detach|interactive|tty|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy)"
)
_LONG = {
    "-v": "--volume",
    "-e": "--env",
    "-p": "--publish",
    "-w": "--workdir",
    "--net": "--network",
}
_USUAL_PORTS = ("8080", "9931")  # of images from before and after October 2026

Options = dict[str, list[str]]


def from_docker(
    words: list[str], scope: Scope, env: dict[str, str], cwd: Path
) -> Invocation | None:
    """`words` follow `docker run`. None for a container that is not llama-server."""
    options, image, tokens = _split(words)
    is_llama = re.search("(?<!o)llama", image, re.IGNORECASE)
    if not is_llama and not any(token.endswith(".gguf") for token in tokens):
        return None
    if (tokens and program_name(tokens[0]) in ("llama-server", "--server")) or (
        tokens and program_name(tokens[0]) == "llama"
    ):
        tokens = tokens[1:]
    tokens = tokens[1:] if tokens and tokens[0] in SUBCOMMANDS else tokens
    found = Invocation(None, tokens, _variables(options, scope, env, cwd))
    found.notices.append(
        f"the image {image} is not used: draftgate launches llama-server itself, from PATH. "
        "Set llama_server to name another binary."
    )
    mounts = _mounts(options)
    folder = (options["--workdir"] or ["/app"])[-1]
    found.move_paths(lambda path: _on_host(PurePosixPath(folder, path), mounts, found.notices))
    args = found.args
    found.set_args(args.without("--host", "--port") + _address(options, args))
    return found


def _split(words: list[str]) -> tuple[Options, str, list[str]]:
    options: Options = defaultdict(list)
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            return options, word, list(rest)
        name, equals, value = word.partition("=")
        if _SWITCH.fullmatch(name):
            continue
        if attached := re.fullmatch(r"-[dit]*([a-z])=?(.*)", word):  # -p8080:8080, -dp 8080:8080
            name, value, equals = f"-{attached[1]}", attached[2], attached[2]
        options[_LONG.get(name, name)].append(value if equals else next(rest, ""))
    return options, "", []


def _variables(options: Options, scope: Scope, env: dict[str, str], cwd: Path) -> dict[str, str]:
    lines = [line for name in options["--env-file"] for line in read_text(cwd / name).split("\n")]
    entries = [line.strip() for line in lines if line.strip() and line.strip()[0] != "#"]
    variables = {}
    for entry in entries + options["--env"]:
        name, equals, value = entry.partition("=")
        variables[name] = (
            value if equals else env.get(name) or scope.get(name) or scope.leave(f"${name}")
        )
    for gpus in options["--gpus"]:
        if chosen := re.search(r"device=([\w,-]+)", gpus):
            variables.setdefault("CUDA_VISIBLE_DEVICES", chosen[1])
    return variables


def _mounts(options: Options) -> dict[PurePosixPath, str]:
    mounts = {}
    for volume in options["--volume"]:
        if match := re.fullmatch(r"((?:[A-Za-z]:)?[^:]+):(/[^:]*)(:[\w,]+)?", volume):
            mounts[PurePosixPath(match[2])] = match[1]
    for mount in options["--mount"]:
        keys = dict(part.partition("=")[::2] for part in mount.split(","))
        target = keys.get("target") or keys.get("dst") or keys.get("destination")
        if target and (source := keys.get("source") or keys.get("src")):
            mounts[PurePosixPath(target)] = source
    here = r"^(\$\(pwd\)|`pwd`|\$\{?PWD\}?|%cd%)"
    return {path: re.sub(here, ".", source, flags=re.IGNORECASE) for path, source in mounts.items()}


def _on_host(path: PurePosixPath, mounts: dict[PurePosixPath, str], notices: list[str]) -> str:
    for target in sorted(mounts, key=lambda target: -len(target.parts)):
        is_named_volume = re.fullmatch(r"\w[\w.-]*", mounts[target])
        if path.is_relative_to(target) and not is_named_volume:
            inside = str(path.relative_to(target))
            return mounts[target] if inside == "." else join_path(mounts[target], inside)
    notices.append(f"warning: {path} is not in a folder mounted from the host. Correct the path.")
    return str(path)


def _address(options: Options, args: LlamaArgs) -> LlamaArgs:
    port = args.value("--port")
    host = (args.value("--host") or "0.0.0.0") if "host" in options["--network"] else "127.0.0.1"
    for published in options["--publish"]:
        outside, _, inside = published.removesuffix("/tcp").rpartition(":")
        if outside and inside in ([port] if port else _USUAL_PORTS):
            address, _, outer_port = outside.rpartition(":")
            return LlamaArgs(["--host", address or "0.0.0.0", "--port", outer_port or inside])
    return LlamaArgs(["--host", host, *(["--port", port] if port else [])])
