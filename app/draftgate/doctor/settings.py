"""The gateway's own settings, and those of llama.cpp that lie outside the arguments."""

import os
from collections.abc import Iterator
from pathlib import Path

from draftgate.config.schema import Config
from draftgate.doctor.findings import Finding, error, note, warning
from draftgate.engine.args import config_ini
from draftgate.notices import WARNING

# Notices with these words are left out, since another check reports them more fully.
_COVERED = (" has no key, ", "the profiles of ")


def check_settings(config: Config) -> Iterator[Finding]:
    for notice in config.notices:
        if not any(words in notice for words in _COVERED):
            finding = warning if notice.startswith(WARNING) else note
            fix = "None is needed, if that is what you meant."
            yield finding("notice", notice.removeprefix(WARNING), fix)
    if not config.listen.is_loopback and not config.api_keys:
        yield warning(
            "no-key",
            f"{config.listen} has no key, so anyone on the network can use it.",
            "Set api_keys or DRAFTGATE_API_KEYS, or pass --api-key in the command.",
        )
    folder = config.state_dir
    existing = next(filter(os.path.lexists, (folder, *folder.parents)))
    if not (os.access(existing, os.W_OK | os.X_OK) and existing.is_dir()):
        cause = f"state_dir is {folder}, but {existing} is not a folder that can be written."
        yield error("state-dir", cause, "Set state_dir to a folder that this user can write.")
    if config.launched():
        yield from _llama_config_files(config.notices)


def _llama_config_files(notices: list[str]) -> Iterator[Finding]:
    fix = "Move the settings that you want into args."
    if os.access(config_ini.SYSTEM_CONFIG, os.F_OK):
        cause = f"Newer builds apply {config_ini.SYSTEM_CONFIG} to every profile, off included."
        yield warning("llama-config", cause, f"{fix} Then remove the file.")
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    own = Path(folder, "llama.cpp", "config.ini")
    if os.access(own, os.F_OK) and not any(str(own) in notice for notice in notices):
        yield warning("llama-config", f"{own} does not apply to the gateway's backends.", fix)
