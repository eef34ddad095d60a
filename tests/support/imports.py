"""Imports, read back as `serve` would read them."""

from pathlib import Path
from textwrap import dedent

from draftgate.config.load import validate
from draftgate.config.yaml_file import parse_yaml
from draftgate.importing.conversion import import_config

NOWHERE = Path("/nowhere")


def imported(text, environ=None, cwd=NOWHERE, **options):
    """The config, its only or first model, and the notices. `text` may be texts by file name."""
    environ = {"PATH": "", **(environ or {})}
    texts = text if isinstance(text, dict) else {"paste": text}
    written, notices = import_config(list(texts.items()), environ, cwd, **options)
    config = validate(parse_yaml(written, "out").data | {"base_dir": cwd})
    return config, next(iter(config.models.values())), "\n".join(notices)


def file(text):
    """An indented block of a test, as the file that it stands for."""
    return dedent(text).lstrip("\n")


def profiles_of(model):
    return {name: str(profile.args) for name, profile in model.profiles.items()}
