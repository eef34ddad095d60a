"""Install conda-forge's CPU build of llama-server into the cache."""

import asyncio
import shutil
import sys
from pathlib import Path

import rattler
from rich.console import Console

from draftgate.demo.cache import building
from draftgate.errors import DraftgateError

DEFAULT_BUILD = 9222
_EXECUTABLE = "Library/bin/llama-server.exe" if sys.platform == "win32" else "bin/llama-server"


def _prefix(build: int, cache: Path) -> Path:
    return cache / f"llama.cpp-b{build}"


def installed_path(build: int, cache: Path) -> Path:
    return _prefix(build, cache) / _EXECUTABLE


def install_llama_server(build: int, cache: Path, console: Console) -> Path:
    prefix = _prefix(build, cache)
    # A conda prefix has its own path written into it, so it cannot be built aside and renamed.
    complete = prefix / ".complete"
    executable = installed_path(build, cache)
    with building(prefix, console):
        if not (complete.exists() and executable.exists()):
            console.print(f"Installing llama.cpp b{build} (CPU) from conda-forge")
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install(build, prefix, cache / "conda", console.is_terminal))
            except Exception as error:  # rattler's errors share no base class
                raise DraftgateError(
                    f"cannot install llama.cpp b{build} from conda-forge: {error}\n"
                    "Check the network, or put a llama-server of your own on PATH."
                ) from error
            complete.touch()
    return executable


async def _install(build: int, prefix: Path, downloads: Path, show_progress: bool) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"llama.cpp =={build} cpu*"],
        gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=downloads / "packages", show_progress=show_progress
    )
