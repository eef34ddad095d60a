"""The files given to one import, which stand in for those that another of them names."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from draftgate.config.text import read_text

MAX_BYTES = 256 * 1024


@dataclass
class Given:
    cwd: Path
    texts: list[tuple[str, str]] = field(default_factory=list, repr=False)  # each after its name
    taken: set[str] = field(default_factory=set)  # the names of those that have stood in

    def read(self, path: Path, *, or_only: bool = False) -> str | None:
        """The file itself, or else one of its name. `or_only`: or else the only one given.

        None too where it is for root alone, as a file of keys often is.
        """
        names = list(dict.fromkeys(name for name, _ in self.texts))
        same = [n for n in names if os.path.realpath(self.cwd / n) == os.path.realpath(path)]
        if not same and os.access(path, os.R_OK) and path.is_file():
            return read_text(path, MAX_BYTES)
        alike = [name for name in names if Path(name).name == path.name]
        for chosen in same or alike or names * (or_only and len(names) == 1):
            self.taken.add(chosen)
            return "\n".join(text for name, text in self.texts if name == chosen)
        return None
