"""A file of API keys, one on a line."""

from pathlib import Path

from draftgate.config.fields import read_key
from draftgate.config.text import read_text
from draftgate.errors import ConfigError


def read_key_file(path: Path) -> list[str]:
    keys = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        # A comment taken for a key would be one that anyone can guess.
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                keys.append(read_key(line))
            except ValueError as error:
                raise ConfigError(f"{path}:{number}: {error}.") from None
    if not keys:
        raise ConfigError(f"{path} holds no key. Put one key on each line.")
    return keys
