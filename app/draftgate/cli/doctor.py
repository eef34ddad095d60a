"""`draftgate doctor`"""

import argparse
import json
import logging
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import psutil
import typer
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from draftgate.cli.options import Words, read_config
from draftgate.cli.remote import Remote, find_gateways
from draftgate.config.command import config_from_command
from draftgate.config.load import DEFAULT_PATH, load_config
from draftgate.config.schema import Config
from draftgate.config.text import printable
from draftgate.doctor.examination import examine
from draftgate.doctor.findings import Finding, Level, from_message
from draftgate.doctor.machine import read_machine
from draftgate.errors import ConfigError

_STYLES = {Level.ERROR: "bold red", Level.WARNING: "bold yellow", Level.NOTE: "bold"}


def command(
    words: Words = None,
    config_path: Annotated[
        Path | None,
        typer.Option(
            "--config", metavar="FILE", help="Default: draftgate.yaml, or else the running gateway."
        ),
    ] = None,
    start: Annotated[bool, typer.Option("--start", help="Launch each profile too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    bandwidth: Annotated[
        float | None,
        typer.Option(min=1, max=1e6, metavar="GB/S", help="This machine's memory bandwidth."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(metavar="URL", help="Which gateway, where you run several.")
    ] = None,
) -> None:
    """Say what is wrong with a set-up, with the cause and the fix."""
    status = None
    try:
        if url and (words or config_path):
            raise ConfigError("--url examines what that gateway serves. Give no command or config.")
        if url or (not (words or config_path or DEFAULT_PATH.exists()) and find_gateways()):
            gateway = Remote(url)
            config, status = _config_of(gateway), gateway.status()
            typer.echo(f"Examining the gateway at {gateway.url}.", err=True)
        else:
            config = read_config(words, config_path, listens=True)
    except ConfigError as fault:
        if as_json:
            lines = str(fault).split("\n")
            _print_json([from_message("config", line, "Correct it.") for line in lines])
        raise
    # What the launcher would log is among the findings.
    logging.getLogger("draftgate").addHandler(logging.NullHandler())
    findings = examine(
        config,
        read_machine(bandwidth),
        start=start,
        status=status,
        say=lambda text: typer.echo(text, err=True),
    )
    if as_json:
        _print_json(findings)
    else:
        _print_findings(findings, start or bool(status))
    if any(finding.level is Level.ERROR for finding in findings):
        raise typer.Exit(1)


def _config_of(gateway: Remote) -> Config:
    """Moves this process to the gateway's folder and environment, which the checks then see."""
    try:
        if gateway.local is None:
            raise ProcessLookupError
        process = psutil.Process(gateway.local.pid)
        words, environ = process.cmdline(), process.environ()
        at = min(words.index(name) for name in ("run", "serve") if name in words)
        os.chdir(process.cwd())
    except (psutil.Error, OSError, ValueError):
        raise ConfigError(
            f"the gateway at {gateway.address} is not a process of yours on this machine. "
            "Run doctor where it runs, or give its command or --config."
        ) from None
    os.environ.clear()
    os.environ.update(environ)
    if words[at] == "run":
        return config_from_command(words[at + 1 :], os.environ, Path.cwd())[0]
    options = argparse.ArgumentParser()
    options.add_argument("--config", type=Path, default=DEFAULT_PATH)
    options.add_argument("--listen")
    given = options.parse_args(words[at + 1 :])
    return load_config(given.config, given.listen)


def _print_json(findings: list[Finding]) -> None:
    ok = all(finding.level is Level.NOTE for finding in findings)
    typer.echo(json.dumps({"ok": ok, "findings": list(map(asdict, findings))}, indent=2))


def _print_findings(findings: list[Finding], started: bool) -> None:
    console = Console(highlight=False)

    def show(text: str) -> None:
        text = printable(text)
        if console.is_terminal:
            console.print(Padding.indent(Text(text, overflow="fold"), 2))
        else:
            console.out(f"  {text}")

    for finding in findings:
        where = ", ".join(finding.where)
        title = Text.assemble((f"{finding.level}: {finding.code}", _STYLES[finding.level]))
        console.print(title + Text(f" ({where})" if where else ""), soft_wrap=True)
        show(finding.cause)
        if not finding.fix.startswith("None is needed"):
            show(f"Fix: {finding.fix}" if finding.level is not Level.NOTE else finding.fix)
    counts = Counter(finding.level for finding in findings if finding.level is not Level.NOTE)
    found = " and ".join(f"{n} {level}{'s' * (n > 1)}" for level, n in counts.items())
    more = "" if started else " --start also launches each profile."
    console.out(f"\n{f'Found {found}' if found else 'Found nothing wrong'}.{more}")
