"""The drafters that a model could have, on this machine and on the Hub. Blocks."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

from draftgate.drafters import hub
from draftgate.drafters.discovery import Stamp, find_drafters
from draftgate.drafters.matching import (
    LARGEST_SHARE,
    Match,
    before_quantisation,
    match,
    without_quantisation,
)
from draftgate.drafters.target import Target
from draftgate.engine.args.drafters import type_by_name
from draftgate.engine.files.gguf import Gguf, is_part, try_gguf
from draftgate.engine.files.hub import is_projector, repository_of
from draftgate.memory.caches import CacheShape, kv_by_layer

# The Hub limits requests, and a header has up to 10 MiB.
MOST_BASES = 3
MOST_REPOSITORIES = 12
MOST_HEADERS = 24
MOST_OF_A_REPOSITORY = 6  # headers

_COARSE = re.compile(r"(?<![a-z0-9])[it]?q[123]_", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Offer:
    drafter: Match
    repository: str | None
    runs: bool
    has_room: bool
    size: int  # of its file
    remote: hub.File | None = None  # None: it is on this machine

    @property
    def name(self) -> str:
        """The name that --pick takes. Outside a cache it is the path; a built-in head has none."""
        path = self.drafter.path.as_posix() if self.drafter.path else ""
        inside = re.sub(".*/snapshots/[^/]+/", "", path)
        return f"{self.repository}/{inside}" if path and self.repository else path


class Offers:
    def __init__(self, target: Target, model: Gguf, pick: str | None) -> None:
        self.target, self._model, self._pick = target, model, (pick or "").strip()
        here = find_drafters(target)
        self.found = [self._local(each, here.stamps) for each in here.drafters or ()]
        self.notes: list[str] = []
        # The model's own repository, and those that it was converted from.
        stated = [target.repository or "", *model.base_repositories[:MOST_BASES]]
        self.origins = list(dict.fromkeys(filter(hub.is_repository, stated)))
        self._headers_left = MOST_HEADERS

    def ranked(self) -> list[Offer]:
        """The likeliest first. Within a type the order is that in which they were found."""
        return sorted(self.found, key=lambda o: (not o.runs, not o.has_room, o.drafter.rank))

    def is_from_the_publisher(self, offer: Offer) -> bool:
        return _owner(offer.repository or "") in map(_owner, self.origins)

    def look_on_the_hub(self) -> None:
        """Raises HubError."""
        hub.connect()
        for repository in islice(self._repositories(), MOST_REPOSITORIES):
            for file in self._one_of_each(repository)[:MOST_OF_A_REPOSITORY]:
                if self._headers_left:
                    self._headers_left -= 1
                    with self._noting():
                        self._examine(file)

    def _examine(self, file: hub.File) -> None:
        header = hub.header(file)
        if (drafter := match(self._model, header)) is None:
            if self._pick:
                self.notes.append(f"{file.repository}/{file.path} was not made for this model.")
            return
        runs, fits = self.target.runs(drafter), self._fits(header)
        if self._pick or drafter.family not in {each.drafter.family for each in self.found}:
            self.found.append(Offer(drafter, file.repository, runs, fits, file.size, file))

    def _repositories(self) -> Iterator[hub.Repository]:
        """The one that is picked, then the model's own, then those that hold a drafter's name."""
        picked = "/".join(self._pick.split("/")[:2])
        if hub.is_repository(picked) and (repository := self._open(picked)):
            yield repository
            return
        for name in self.origins:  # the loop appends the bases that it finds
            if repository := self._open(name):
                bases = repository.bases[:MOST_BASES] if name == self.target.repository else []
                self.origins += [base for base in bases if base not in self.origins]
                yield repository
        others = {each.name: each for each in self._listed() if each.name not in self.origins}
        owners = set(map(_owner, self.origins))
        for each in sorted(others.values(), key=lambda each: _owner(each.name) not in owners):
            if any(map(self._is_wanted, each.files)) and (repository := self._open(each.name)):
                yield repository

    def _listed(self) -> list[hub.Repository]:
        listed: list[hub.Repository] = []
        with self._noting():
            for origin in self.origins:
                listed += hub.based_on(origin)
            # A drafter's conversion names the drafter as its base, and not the model.
            originals = [each.name for each in listed if type_by_name(each.name) and not each.files]
            for name in originals[:MOST_BASES]:
                listed += (converted := hub.based_on(name))
                if not any(each.files for each in converted):
                    self.notes.append(f"{name} has no GGUF file, so llama-server cannot load it.")
            # Many headers name no base, or the one before the last round of training.
            if words := self._name():
                listed += hub.named(words)
        return listed

    def _name(self) -> str | None:
        """The model's name to search by. It needs a size or a version, unlike `model.gguf`."""
        names = [
            (self.target.repository or "").rpartition("/")[2],
            self._model.files[0].stem if self._model.files[0].suffix else "",
            str(self._model.metadata.get("general.name", "")).replace(" ", "-"),
        ]
        plain = re.compile(r"(?=.*\d)[\w.-]{4,96}", re.ASCII)
        return next(filter(plain.fullmatch, map(before_quantisation, names)), None)

    def _open(self, name: str) -> hub.Repository | None:
        with self._noting():
            return hub.repository(name)
        return None

    def _is_wanted(self, file: hub.File) -> bool:
        if is_part(file.path) or is_projector(file.path):
            return False
        if file.size > LARGEST_SHARE * self._model.weights:
            return False
        path, whole = PurePosixPath(file.path), f"{file.repository}/{file.path}"
        if not self._pick:
            return type_by_name(whole.partition("/")[2]) is not None
        names = (file.repository, whole, file.path, path.name, path.stem)
        return self._pick.lower() in map(str.lower, names)

    def _one_of_each(self, repository: hub.Repository) -> list[hub.File]:
        """Of a drafter's quantisations, the smallest that is fine enough, or else the finest."""
        chosen: dict[str, hub.File] = {}
        for file in sorted(
            filter(self._is_wanted, repository.files),
            key=lambda f: (True, -f.size) if _COARSE.search(f.path) else (False, f.size),
        ):
            chosen.setdefault(without_quantisation(file.path), file)
        return sorted(chosen.values(), key=lambda file: not type_by_name(file.path))

    def _local(self, drafter: Match, stamps: dict[Path, Stamp]) -> Offer:
        path, runs = drafter.path, self.target.runs(drafter)
        if path is None:
            return Offer(drafter, self.target.repository, runs, has_room=True, size=0)
        header = None if path in self.target.named else try_gguf(path)
        fits = header is None or self._fits(header)
        return Offer(drafter, repository_of(path), runs, fits, stamps[path][0])

    def _fits(self, drafter: Gguf) -> bool:
        shape = CacheShape(self.target.context or self._model.number("context_length"))
        return drafter.weights + sum(kv_by_layer(drafter, shape)) <= self.target.spare_memory

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except hub.RepositoryError as error:
            self.notes += [str(error)] * (str(error) not in self.notes)


def _owner(repository: str) -> str:
    return repository.partition("/")[0].lower()
