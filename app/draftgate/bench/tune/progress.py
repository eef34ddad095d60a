"""What is being measured and how long is left, on standard error."""

from typing import Self

from rich import progress
from rich.console import Console


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 0):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Progress:
    """A bar on a terminal; elsewhere only the lines, which then carry the time left."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            refresh_per_second=2,  # the server under test may share our cores
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, left="")
        self._left = ""

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def doing(self, what: str) -> None:
        self._bar.update(self._task, description=what)

    def forecast(self, spent: float, left: float) -> None:
        self._left = f"about {duration(left)} left"
        self._bar.update(self._task, completed=spent, total=spent + left + 1, left=self._left)

    def result(self, line: str) -> None:
        self.say(line if self._console.is_terminal else f"{line} ({self._left})")

    def say(self, line: str) -> None:
        self._console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
