"""A profile as a plain llama-server command, to run with no gateway."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from draftgate.engine.args import flags
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import shell_join

_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|PROXY", re.IGNORECASE)
_OF_DEVICES = re.compile("(CUDA|GGML|HIP|HSA|ROCR)_")
_SETTING = re.compile(r"[^\s{}\"']{1,200}")


def plain_command(launch: Launch) -> str:
    """Secrets are hidden, as people post these."""
    windows = sys.platform == "win32"
    env = {name: "***" if _SECRET.search(name) else value for name, value in launch.env.items()}
    args = launch.args.non_speculative() + launch.for_clients + launch.args.speculative()
    line = quoted([*launch.program.argv, *(token for o in args.options for token in o.shown)])
    if windows:
        line = " && ".join([*(f'set "{name}={value}"' for name, value in env.items()), line])
    else:
        line = " ".join([*(f"{name}={shlex.quote(value)}" for name, value in env.items()), line])
    relative = any(not Path(name).is_absolute() for name in launch.args.files())
    if relative and launch.cwd != Path.cwd():
        return f"cd {'/d ' * windows}{quoted([str(launch.cwd)])} && {line}"
    return line


def public_command(launch: Launch) -> str:
    """The command for a public report: files lose their folders, and free text is hidden."""
    words = [f"{name}={value}" for name, value in launch.env.items() if _OF_DEVICES.match(name)]
    words.append("llama-server")
    files = set(launch.args.files())
    for option in launch.args.options:
        values = (Path(value).name if value in files else value for value in option.values)
        is_text = option.name in flags.TAKES_ANY_TEXT
        words += [option.flag] * bool(option.flag)
        words += [value if _SETTING.fullmatch(value) and not is_text else "***" for value in values]
    # A file's name can hold bytes that are not UTF-8, which JSON cannot.
    return "".join(char if char.isprintable() else "?" for char in " ".join(words))


def quoted(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shell_join(words)
