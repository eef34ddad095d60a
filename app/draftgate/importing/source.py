"""A text to import, and where the files that it names are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from draftgate.importing.given import Given
from draftgate.importing.scope import Scope
from draftgate.importing.shells import Shell


@dataclass
class Source:
    name: str  # a path, or what stands for one in messages
    environ: Mapping[str, str] = field(repr=False)
    given: Given  # with every other text of this import
    shell: Shell | None = None  # None: guessed
    notices: list[str] = field(default_factory=list)  # of the text, not of one command in it
    scope: Scope = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.scope = Scope(self.environ)

    @property
    def cwd(self) -> Path:
        return self.given.cwd

    @property
    def folder(self) -> str:
        """The text's own, as a path from `cwd`. Empty where the two are the same."""
        folder = Path(self.name).parent
        return "" if self.cwd / folder == self.cwd else str(folder)
