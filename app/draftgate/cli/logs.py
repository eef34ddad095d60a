"""`draftgate logs`: what the gateway and its backends have logged."""

import re
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from draftgate.cli.remote import every_gateway, find_gateways, serving, state_dirs
from draftgate.errors import ConfigError, DraftgateError
from draftgate.state.log import SharedLog

LINES_BEFORE_FOLLOWING = 40  # about a screen
POLL_SECONDS = 0.25


def command(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Only this model, or MODEL@PROFILE.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Show the latest lines, and then new ones.")
    ] = False,
) -> None:
    """Show the log of the gateway and its backends, also after it has stopped."""
    logs = list(map(SharedLog, state_dirs()))
    log = next((each for each in logs if each.path.exists()), None)
    if log is None:
        raise DraftgateError(
            f"there is no log at {logs[0].path}. Start a gateway, or set DRAFTGATE_STATE_DIR to "
            "the state_dir of yours."
        )
    served = _served_as(model) if model else []
    names = "|".join(map(re.escape, served or [model or ""]))
    is_wanted = re.compile(rf"\S+ \S+ (\w+: )?({names})(@|: | )" if model else "").match

    def wait() -> bool:
        time.sleep(POLL_SECONDS * follow)
        return follow

    try:
        for count, lines in enumerate(log.read(wait)):
            shown = list(filter(is_wanted, lines))
            if model and not (count or shown or served):
                raise ConfigError(f"the log has no line about {model!r}. Check the name.")
            shown = shown[-LINES_BEFORE_FOLLOWING:] if follow and not count else shown
            sys.stdout.buffer.writelines(f"{line}\n".encode() for line in shown)
            sys.stdout.buffer.flush()
    except PermissionError:
        raise DraftgateError(f"{log.path} is another user's. Run this as that user.") from None


def _served_as(name: str) -> list[str]:
    """The model that an alias stands for, which only a running gateway knows."""
    with suppress(DraftgateError):
        if find_gateways():
            return [model for _, model in serving(every_gateway(None, None), [name])]
    return []
