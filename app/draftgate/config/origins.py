"""The web origins that a command lets in. The server's own default, all of them, is never taken."""

from collections.abc import Sequence

from draftgate.config.fields import read_origin
from draftgate.config.server_command import ServerCommand
from draftgate.notices import WARNING


def origins_of(commands: Sequence[ServerCommand], notices: list[str]) -> list[str]:
    """Those that every command allows, since one gateway serves them all."""
    first, *others = (_written(command, notices) for command in commands)
    origins = [origin for origin in first if all(origin in each for each in others)]
    if any(set(each) != set(origins) for each in (first, *others)):
        notices.append("the commands differ in --cors-origins, so only those of all are allowed.")
    if "*" in origins:
        notices.append(
            f"{WARNING}--cors-origins * lets every web site that you visit call the gateway. "
            "Name your own origins instead."
        )
    return origins


def _written(command: ServerCommand, notices: list[str]) -> list[str]:
    listed = command.args.value("--cors-origins") or command.env.get("LLAMA_ARG_CORS_ORIGINS", "")
    origins = []
    for text in filter(str.strip, listed.split(",")):
        try:
            origins.append(read_origin(text.strip()))
        except ValueError as error:
            notices.append(f"--cors-origins {text.strip()} is left out: {error}.")
    return origins
