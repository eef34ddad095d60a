"""`draftgate report`: a running gateway's findings as Markdown that is safe to post."""

import getpass
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from draftgate.cli.remote import Key, Remote, Url
from draftgate.config.text import printable
from draftgate.errors import DraftgateError

_FOLDERS = re.compile(r"""(?<![\w.:/-])(?:~|[A-Za-z]:)?[/\\](?:[^\s/\\'"]+[/\\])*(?=[^\s/\\])""")
_HOMES = re.compile(r"""(?:[A-Za-z]:)?[/\\](?:home|Users)[/\\][^/\\'"\n]+(?=[/\\])""")


def command(url: Url = None, api_key: Key = None) -> None:
    """Print hardware, command and measurements as Markdown, for an issue or a forum."""
    gateway = Remote(url, api_key)
    status = gateway.status()
    try:
        typer.echo("\n".join(report(status)))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DraftgateError(
            f"cannot read the status from {gateway.address}. Restart the gateway, which may be "
            "another version."
        ) from error


def report(status: dict[str, Any]) -> Iterator[str]:
    machine = status["machine"]
    yield f"# draftgate {_text(status['version'])}\n"
    host = f"{machine['system']}, {machine['processor']}, {_gib(machine['memory'])}"
    yield f"- Host: {_text(host)}"
    for gpu in machine["gpus"]:
        size = _gib(gpu["memory"]) if gpu["memory"] else "shares the host's memory"
        yield f"- {_text(gpu['name'])}: {_text(gpu['model'])}, {size}"
    for name, model in status["models"].items():
        yield f"\n## {_text(name)}\n"
        yield f"Build: {_text(model['build'] or 'not loaded yet')}\n"
        if model["public_command"]:
            yield from _block([model["public_command"]])
        yield _text(model["gain"]["verdict"])
        if search := model["search"]:
            yield from _search(search)
        for backend, state in model["backends"].items():
            if state["degraded"] or state["device_lines"]:
                yield f"\n### Devices of {_text(backend)}\n"
            if state["degraded"]:
                yield f"Degraded: {_text(state['degraded'])}.\n"
            if state["device_lines"]:
                yield from _block(state["device_lines"])


def _search(search: dict[str, Any]) -> Iterator[str]:
    if rows := [row for row in search["measured"] if row["ratio"]]:
        yield f"\n### Measured against {_text(search['command'])}\n"
        yield "| Profile | Arguments | Speed | 95% interval | Requests | Against off |"
        yield "|---|---|--:|--:|--:|--:|"
    for row in rows:
        cells = (
            row["profile"] + " (winner)" * (row["profile"] == search["winner"]),
            row["args"],
            _times(row["ratio"]),
            f"{row['low']:.2f} to {row['high']:.2f}" if row["low"] and row["high"] else "",
            row["requests"] or "",
            _times(row["ratio_to_off"]),
        )
        yield f"| {' | '.join(map(_text, cells))} |"
    if search["dropped"]:
        yield "\n### Dropped\n"
    for row in search["dropped"]:
        yield f"- {_text(row['profile'])} ({_text(row['args'])}): {_text(row['reason'])}"


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}" if ratio else ""


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def _block(lines: list[str]) -> Iterator[str]:
    """Indented, so that no text can end it."""
    yield from (f"    {_public(line)}" for line in lines)
    yield ""


def _text(value: object) -> str:
    return re.sub(r"[\\`*\[\]<>|~&@]|(?<!\w)_|_(?!\w)", r"\\\g<0>", _public(str(value)))


def _public(text: str) -> str:
    """One line, with files by their names alone, and without the user's name."""
    if len((home := Path.home()).parts) > 1:
        text = text.replace(str(home), "~")
    text = _FOLDERS.sub("", _HOMES.sub("~", text))
    with suppress(OSError, KeyError):  # a container's user may have no name
        text = re.sub(rf"(?i)(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text)
    return printable(text)
