"""From other people's files to the text of a config."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from draftgate.config import yaml_file
from draftgate.config.command import as_the_binary_runs
from draftgate.config.files import find_program
from draftgate.config.load import validate
from draftgate.config.merge import settings_for
from draftgate.config.server_command import ServerCommand
from draftgate.engine.args import flags
from draftgate.engine.args.drafters import PLAIN, drafter_type
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.translation import translate
from draftgate.engine.process.binary import SUBCOMMANDS, BinaryInfo, Program, inspect_binary
from draftgate.errors import ConfigError, DraftgateError
from draftgate.importing.collecting import collect
from draftgate.importing.shells import Shell
from draftgate.importing.source import Given
from draftgate.importing.writing import write_config

# Stands in for a binary that is not here. What it rewrites is translated back for an old build
# when the config is served, so nothing is lost; it drops nothing that cannot come back.
_KEPT = ("--spec-draft-n-max", "--spec-replace", "--load-mode", "--mmap", "--no-mmap", "--mlock")
_CURRENT_ERA = BinaryInfo(
    {
        spelling: "VALUE"
        for spelling in (*flags.ALL_SPELLINGS, *_KEPT)
        if flags.canonical(spelling) not in ("--draft-max", "--draft-min")
    },
    spec_types=(PLAIN,),
)


def import_config(
    texts: Sequence[tuple[str, str]],
    environ: Mapping[str, str],
    cwd: Path,
    *,
    shell: Shell | None = None,
    llama_server: str | None = None,
) -> tuple[str, list[str]]:
    """`texts` pairs each name with its text. Returns the config and the notices that head it."""
    commands, notices = collect(Given(cwd, list(texts)), environ, shell)
    commands = [_for_binary(command, llama_server, environ, cwd) for command in commands]
    # A key file that is not here, or is in a folder that this user may not enter, stays a
    # reference, so that its keys are not dropped.
    key_files = (name for command in commands for name in command.key_files)
    absent = [name for name in key_files if not os.path.exists(cwd / name)]  # noqa: PTH110
    if len(set(absent)) == 1:
        commands = [
            replace(c, key_files=[n for n in c.key_files if n not in absent]) for c in commands
        ]
    settings, more = settings_for(commands, cwd, guarded=bool(absent))
    notices = list(dict.fromkeys(more + notices))
    validate(settings | {"base_dir": cwd} | ({"allow_anonymous": True} if absent else {}))
    if absent:
        settings["api_key_file"] = absent[0]
        notices.append(f"warning: the key file {absent[0]} is not here. Serving will need it.")
    written = write_config(settings, notices)
    if len(written.encode(errors="replace")) > yaml_file.MAX_BYTES:
        raise ConfigError(
            f"the config would be over {yaml_file.MAX_BYTES // 1024} KiB. Import fewer models."
        )
    return written, notices


def _for_binary(
    command: ServerCommand, chosen: str | None, environ: Mapping[str, str], cwd: Path
) -> ServerCommand:
    if chosen:
        command = replace(command, binary=chosen)
        binary = inspect_binary(find_program(chosen, cwd, environ.get("PATH")))
    else:
        binary = _installed(command.binary, environ)
    command = as_the_binary_runs(command, binary)
    args, notices = translate(command.args, binary, cwd, command.env)
    if binary is _CURRENT_ERA and _is_for_the_binary_to_say(command.args, cwd):
        args, notices = translate(command.args, replace(binary, spec_types=()), cwd)
    if binary is _CURRENT_ERA:
        notices = [
            notice.replace("this llama-server", "a current llama-server") for notice in notices
        ]
    return replace(command, args=args, notices=[*command.notices, *notices])


def _is_for_the_binary_to_say(args: LlamaArgs, cwd: Path) -> bool:
    """Builds differ in which drafter they take from a repository, or from a model with a head."""
    with_head = drafter_type(args, cwd, prefers_head=True) != drafter_type(args, cwd)
    return args.has("--hf-repo-draft") or with_head


def _installed(named: str | None, environ: Mapping[str, str]) -> BinaryInfo:
    """Only the llama.cpp on PATH is asked for its flags: a pasted path could be anything."""
    start, _, last = (named or "").rpartition(" ")
    name, words = (start, (last,)) if start and last in SUBCOMMANDS else (named, tuple[str]())
    usual = "llama" if words else "llama-server"
    found = shutil.which(usual, path=environ.get("PATH"))
    if found is None or name not in (None, usual, f"{usual}.exe", found):
        return _CURRENT_ERA
    try:
        return inspect_binary(Program(Path(found), words))
    except DraftgateError:
        return _CURRENT_ERA
