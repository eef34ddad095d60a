"""The values of a YAML file that another program reads, with a clear error for a wrong shape."""

import re
import shlex
from dataclasses import dataclass
from typing import Any

from draftgate.config.load import dotted
from draftgate.config.yaml_file import KeyPath, YamlFile
from draftgate.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Entry:
    file: YamlFile
    path: KeyPath
    value: Any

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getitem__(self, key: str) -> "Entry":
        self._expect(dict, "`key: value` lines")
        return Entry(self.file, (*self.path, key), (self.value or {}).get(key))

    @property
    def line(self) -> int:
        return self.file.line(self.path)

    def pairs(self) -> list[tuple[str, "Entry"]]:
        self._expect(dict, "`key: value` lines")
        return [(key, self[key]) for key in self.value or ()]

    def items(self) -> list["Entry"]:
        """A lone value counts as a list of one."""
        values = self.value if isinstance(self.value, list) else [self.value] * bool(self.value)
        return [Entry(self.file, (*self.path, n), value) for n, value in enumerate(values)]

    def text(self) -> str:
        self._expect(str, "text")
        return str(self.value or "")

    def words(self, text: str) -> list[str]:
        """`text`, which is this entry's with its variables filled in, split as a shell would."""
        try:
            return shlex.split(re.sub(r"\\[ \t]*+(\n|$)|(?<!\S)\\ ++(?=-)", " ", text))
        except ValueError:
            raise self.error("a quote is never closed. Close it") from None

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.file.where(self.path)}: {dotted(self.path)}: {message}.")

    def _expect(self, kind: type, name: str) -> None:
        if self.value is not None and not isinstance(self.value, kind):
            raise self.error(f"expected {name}. Check the indentation and the quotes")
