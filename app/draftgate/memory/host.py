"""System memory, within the limits of a container or a systemd unit."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# The files with limits, the file with the usage, and the prefix of the keys in memory.stat.
_Layout = tuple[tuple[str, ...], str, str]
_V1: _Layout = (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
_V2: _Layout = (("memory.max", "memory.high"), "memory.current", "")


def read_host(root: Path = Path("/")) -> tuple[int, int]:
    """Total and available bytes. File cache that can be dropped counts as available."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for folder, (limit_files, usage_file, prefix) in _control_groups(root):
        limits = [limit for name in limit_files if (limit := _number(folder / name)) is not None]
        if not limits:
            continue
        stat = dict(line.partition(" ")[::2] for line in _read(folder / "memory.stat").splitlines())
        cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
        used = max((_number(folder / usage_file) or 0) - cache, 0)
        total = min(total, *limits)
        available = min(available, max(min(limits) - used, 0))
    return total, available


def _control_groups(root: Path) -> Iterator[tuple[Path, _Layout]]:
    """This process's groups and all above them. A container sees its own at the top."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            mount, layout = root / "sys/fs/cgroup", _V2
        elif "memory" in controllers.split(","):
            mount, layout = root / "sys/fs/cgroup/memory", _V1
        else:
            continue
        path = PurePosixPath(group.lstrip("/"))
        for ancestor in (path, *path.parents):
            yield mount / ancestor, layout


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else None  # "max" is no limit
