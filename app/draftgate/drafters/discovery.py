"""The drafters that a model has on this machine. Blocks, and opens no connection."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path

from draftgate.config.text import printable
from draftgate.drafters.matching import LARGEST_SHARE, Match, match, preference
from draftgate.drafters.target import Target
from draftgate.engine.args.drafters import MTP, TYPES, has_mtp_head, type_by_name
from draftgate.engine.args.launch import Launch
from draftgate.engine.files.gguf import Gguf, is_first_part, try_gguf
from draftgate.engine.files.hub import is_projector, snapshots_in, with_cached_files

# The gateway looks every few seconds, and a model can lie in a folder as large as a home folder.
MOST_LEVELS = 2  # of subfolders
MOST_ENTRIES = 2000  # files and folders, beside the model and in each snapshot
MOST_HEADERS = 64  # read for one model; each takes up to a tenth of a second
MOST_OF_A_TYPE = 2  # are tried, since each costs the search several loads

Stamp = tuple[int, int]  # a file's size and time of change


@dataclass(frozen=True, slots=True)
class Found:
    target: Target
    # The likeliest first, with one quantisation of each. None: the model cannot be read.
    drafters: list[Match] | None = None
    stamps: dict[Path, Stamp] = field(default_factory=dict)  # of those drafters' files

    def to_try(self) -> list[Match]:
        """The drafters that the binary can run, up to a limit for each type."""
        chosen, taken = [], Counter[str]()
        for drafter in filter(self.target.runs, self.drafters or ()):
            if taken[drafter.kind] < MOST_OF_A_TYPE:
                chosen.append(drafter)
                taken[drafter.kind] += drafter.path not in (None, *self.target.named)
        return chosen

    def advice(self) -> list[str]:
        """What would get the model a drafter, or a better one."""
        if self.drafters is None:
            return []
        runs = [drafter for drafter in self.drafters if self.target.runs(drafter)]
        best = runs[0].rank if runs else len(TYPES)
        lines = [
            f"{printable(d.path.name) if d.path else 'The file of the model'} holds "
            f"{TYPES[d.kind].title}, which this binary cannot run. It needs {binary_needed(d)}."
            for d in self.drafters
            if d not in runs and d.rank < best
        ]
        if not (self.target.drafts or any(drafter.path for drafter in runs)):
            has = "no drafter but its own MTP head" if runs else "no drafter"
            lines.append(f"The model has {has}. `draftgate drafters` looks for one to download.")
        return lines


def header_of(launch: Launch, flag: str) -> Gguf | None:
    """The header of the file that a flag names. None where it is not here yet, or is damaged."""
    named = with_cached_files(launch.args, launch.env).inputs(flag)
    return next((try_gguf(launch.cwd / name) for _, name in named), None)


def binary_needed(drafter: Match) -> str:
    if drafter.is_for_a_fork:
        return "the fork of llama.cpp that it was converted for"
    return f"a newer llama-server, with --spec-type {drafter.kind}"


def find_drafters(target: Target) -> Found:
    """Quick once the headers have been read: a file is read again only when it changes."""
    model = target.header()
    if model is None or (model_stamp := _stamp(model.files[0])) is None:
        return Found(target)
    stamps = _candidates(model, target)
    matches = [_match(model.files[0], model_stamp, path, stamp) for path, stamp in stamps.items()]
    families: dict[int, Match] = {}
    for drafter in sorted(
        filter(None, matches),
        key=lambda d: (d.path not in target.named, preference(d.size, d.parameters)),
    ):
        families.setdefault(drafter.family, drafter)
    drafters = [*[Match(MTP)] * has_mtp_head(model), *families.values()]
    drafters.sort(key=lambda drafter: (drafter.rank, drafter.size))
    return Found(target, drafters, {d.path: stamps[d.path] for d in drafters if d.path})


@lru_cache(maxsize=16 * MOST_HEADERS)
def _match(model: Path, _model_stamp: Stamp, file: Path, _stamp: Stamp) -> Match | None:
    ours, theirs = try_gguf(model), try_gguf(file)
    return match(ours, theirs) if ours and theirs else None


def _candidates(model: Gguf, target: Target) -> dict[Path, Stamp]:
    """The files worth reading. Those that are named like a drafter come first, then the nearest."""
    paths = [*target.named, *_files_under(model.files[0].parent)]
    # The model may be in a subfolder of its snapshot, and that snapshot in another cache.
    for cache in dict.fromkeys([*_cache_holding(model.files[0]), target.cache]):
        paths += [path for snapshot in snapshots_in(cache) for path in _files_under(snapshot)]
    unique: dict[Path, tuple[Path, Stamp]] = {}
    for path in paths:
        stamp = _stamp(path) if is_first_part(path.name) and not is_projector(path.name) else None
        if stamp and stamp[0] <= LARGEST_SHARE * model.weights and path not in model.files:
            unique.setdefault(path.resolve(), (path, stamp))

    def is_unmarked(path: Path) -> bool:
        return path not in target.named and not type_by_name(str(Path(*path.parts[-5:])))

    return dict(sorted(unique.values(), key=lambda each: is_unmarked(each[0]))[:MOST_HEADERS])


def _cache_holding(file: Path) -> list[Path]:
    return [folder.parent for folder in file.parents if folder.name.startswith("models--")][:1]


def _files_under(folder: Path) -> list[Path]:
    """Level by level, so that a large subfolder cannot hide the files beside the model."""
    entries = islice(_entries(folder), MOST_ENTRIES)
    return [Path(entry.path) for entry in entries if entry.name.lower().endswith(".gguf")]


def _entries(top: Path) -> Iterator[os.DirEntry[str]]:
    folders = [(str(top), 0)]
    for folder, level in folders:
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in sorted(islice(listing, MOST_ENTRIES), key=lambda entry: entry.name):
                yield entry
                with suppress(OSError):  # a link that cannot be followed must not hide the rest
                    if level < MOST_LEVELS and not entry.name.startswith(".") and entry.is_dir():
                        folders.append((entry.path, level + 1))


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
