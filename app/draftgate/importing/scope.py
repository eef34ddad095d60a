"""The variables that pasted text sets and uses."""

import re
from collections.abc import Mapping

from draftgate.config.text import MAX_BYTES

MAX_VARIABLES = 500

# These are meant for the server, with or without `export`.
_FOR_THE_SERVER = re.compile(
    r"(CUDA|GGML|LLAMA|HIP|HSA|ROCR|OMP|HF|LD|DYLD|ONEAPI|VK|ZES)_.*|PATH", re.IGNORECASE
)


class ShellError(ValueError):
    """The text cannot be read as a command. The message names the cause and the fix."""


class Scope:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.borrowed: list[str] = []  # names whose value came from the importing shell
        self.unresolved: list[str] = []  # text that only running it could give a value
        self._environ = environ
        self._values: dict[str, str] = {}
        self._exported: set[str] = set()
        self._used: set[str] = set()
        self._expanded = 0

    def set(self, name: str, value: str | None, *, export: bool) -> None:
        if value is not None:
            self._values[name] = value
        if export:
            self._exported.add(name)
        self._check_count()

    def unset(self, name: str) -> None:
        self._values.pop(name, None)

    def get(self, name: str, *, any_case: bool = False) -> str | None:
        if any_case and name not in self._values:
            name = next((n for n in self._values if n.upper() == name.upper()), name.upper())
        value = self._values.get(name)
        if value is not None:
            self._used.add(name)
        elif (value := self._environ.get(name)) is not None:
            self.borrowed.append(name)
        self._expanded += len(value or "")
        if self._expanded > MAX_BYTES:
            raise ShellError(f"variables expand to over {MAX_BYTES // 1024} KiB. Write them out")
        return value

    def leave(self, written: str) -> str:
        self.unresolved.append(written)
        self._check_count()
        return written

    def _check_count(self) -> None:
        if len(self._values) + len(self.unresolved) > MAX_VARIABLES:
            raise ShellError(f"there are over {MAX_VARIABLES} variables. Paste the commands alone")

    def exported(self) -> dict[str, str]:
        """Without those that only served to spell a command, such as MODEL or KEY."""
        return {
            name: value
            for name, value in self._values.items()
            if _FOR_THE_SERVER.fullmatch(name)
            or (name in self._exported and name not in self._used)
        }
