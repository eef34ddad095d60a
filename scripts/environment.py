"""Makes the checkout's .venv and runs a module in it. Needs nothing but Python."""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 11)


def run(extra, module, arguments):
    """Install the project with `extra` unless that is done, then become `python -m module`."""
    try:
        _prepare(extra)
    except KeyboardInterrupt:
        sys.exit(130)
    command = [str(PYTHON), "-m", module, *arguments]
    if os.name != "nt":
        os.execv(PYTHON, command)
    signal.signal(signal.SIGINT, lambda *_: None)  # the child gets Ctrl+C too, and stops in order
    sys.exit(subprocess.call(command))


def _prepare(extra):
    # An editable install holds the checkout's path, so a moved checkout installs again.
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = VENV / f"installed-{extra}"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    if not PYTHON.exists():
        if sys.version_info < OLDEST_PYTHON:
            sys.exit(f"draftgate needs Python 3.11 or later; this is {sys.version.split()[0]}.")
        _step(
            [sys.executable, "-m", "venv", "--clear", "--without-pip", VENV],
            "create .venv. Check that the checkout is writable",
        )
    if subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        _step(
            [PYTHON, "-m", "ensurepip"],
            "put pip into .venv. On Debian and Ubuntu, install the package python3-venv",
            stdout=subprocess.DEVNULL,
        )
    print(f"Installing draftgate[{extra}] into {VENV}", file=sys.stderr)
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    _step([*pip, "--editable", f".[{extra}]"], "install the dependencies. Check the network")
    stamp.write_text(wanted)


def _step(command, purpose, **options):
    if subprocess.run(command, cwd=ROOT, **options).returncode:
        sys.exit(f"Cannot {purpose}, then run this again.")
