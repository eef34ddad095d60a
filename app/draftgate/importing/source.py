"""The texts of one import, and the files that they name."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from draftgate.config.text import read_text
from draftgate.importing.invocation import Invocation
from draftgate.importing.scope import Scope
from draftgate.importing.shells import Shell

MAX_BYTES = 256 * 1024


@dataclass
class Given:
    """The user may give a copy of a file that another text names, and that is not here."""

    cwd: Path
    texts: list[tuple[str, str]] = field(repr=False)  # names and texts
    taken: set[str] = field(default_factory=set)  # the names of those that `read` has returned

    def read(self, path: Path, *, or_only: bool = False) -> str | None:
        """The file, or else a given text of its name, or with `or_only` the only text given.

        A file that this user may not read, as one of keys often is, counts as absent.
        """
        names = list(dict.fromkeys(name for name, _ in self.texts))
        same = [n for n in names if os.path.realpath(self.cwd / n) == os.path.realpath(path)]
        if not same and os.access(path, os.R_OK) and path.is_file():
            return read_text(path, MAX_BYTES)
        alike = [name for name in names if Path(name).name == path.name]
        only = names if or_only and len(names) == 1 else []
        for chosen in same or alike or only:
            self.taken.add(chosen)
            return "\n".join(text for name, text in self.texts if name == chosen)
        return None


@dataclass
class Source:
    """One text, and what has been found in it."""

    name: str  # a path, or what stands for one in messages
    scope: Scope = field(repr=False)
    given: Given
    shell: Shell | None  # None: guessed
    invocations: list[Invocation] = field(default_factory=list)
    presets: list[str] = field(default_factory=list)  # texts, which a router command may name
    notices: list[str] = field(default_factory=list)  # of the text, not of one command in it
    mentions_a_key: bool = False

    @property
    def cwd(self) -> Path:
        return self.given.cwd

    @property
    def folder(self) -> str:
        """The text's own, as a path from `cwd`. Empty where the two are the same."""
        folder = Path(self.name).parent
        return "" if self.cwd / folder == self.cwd else str(folder)
