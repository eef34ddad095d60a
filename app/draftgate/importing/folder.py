"""The folder that a script is in, as `cd` and its like change it."""

from draftgate.importing.control import SUBSHELL, Block
from draftgate.importing.invocation import OWN_FOLDER, join_path, seen_from
from draftgate.importing.scope import Scope
from draftgate.importing.statements import Statement

_PUSH, _POP = ("pushd", "push-location"), ("popd", "pop-location")
CHANGING = ("cd", "set-location", *_PUSH, *_POP)
_OPTIONS = ("--", "-p", "-l", "-path", "-literalpath")


class Folder:
    def __init__(self, scope: Scope) -> None:
        self.path = ""
        self._scope = scope
        self._pushed: list[str] = []
        self._before: dict[Block, str] = {}  # each subshell that has changed it

    def leave_subshells(self, statement: Statement) -> None:
        for ended in [block for block in reversed(self._before) if block not in statement.inside]:
            self._go(self._before.pop(ended))

    def change(self, statement: Statement) -> None:
        command, *words = statement.words
        for block in statement.inside:
            if block.kind == SUBSHELL:
                self._before.setdefault(block, self.path)
        self._pushed += [self.path] * (command.lower() in _PUSH)
        targets = [word for word in words if word.lower() not in _OPTIONS]
        if command.lower() in _POP:
            self._go(self._pushed.pop() if self._pushed else self.path)
        elif len(targets) == 1 and not targets[0].startswith("-"):
            self._go(seen_from(self.path, targets[0]))
        else:
            self._go(self._scope.unread(statement.line))

    def _go(self, path: str) -> None:
        self.path = "" if path.rstrip("/\\") == "." else path
        self._scope.set("PWD", join_path(OWN_FOLDER, self.path or "."), export=False)
