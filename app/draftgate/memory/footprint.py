"""The memory that one backend needs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from draftgate.engine.process.devices import REMOTE
from draftgate.errors import ConfigError
from draftgate.state.memory import FootprintState

HOST = "host"
MIB = 2**20
GIB = 2**30

Source = Literal["estimated", "stated", "measured"]


@dataclass(frozen=True, slots=True)
class Footprint:
    private: Mapping[str, int]  # by device: `host`, `gpu0`, `rpc:HOST:PORT`, ...
    # Host memory that every process mapping the same file shares, by the file's path.
    shared: Mapping[str, int] = field(default_factory=dict)
    source: Source = "estimated"
    # The devices behind the process's CUDA0, CUDA1, ...; `host` where a GPU has no memory.
    gpus: tuple[str, ...] = ()
    # What running out of memory has shown. Not stored, as the cause may have been a neighbour.
    floor: Mapping[str, int] = field(default_factory=dict)
    peers: tuple[str, ...] = ()  # the RPC servers that it connects to; not stored

    def own(self) -> dict[str, int]:
        return dict(Counter(self.private) | Counter(self.floor))

    def by_device(self) -> dict[str, int]:
        return total([self])

    def to_json(self) -> dict[str, Any]:
        return {
            "private": dict(self.private),
            "shared": dict(self.shared),
            "source": self.source,
            "gpus": list(self.gpus),
        }

    @classmethod
    def from_json(cls, data: Any) -> "Footprint":
        """Raises ValueError on damage."""
        state = FootprintState.model_validate(data)
        return cls(state.private, state.shared, state.source, tuple(state.gpus))


def total(footprints: Iterable[Footprint]) -> dict[str, int]:
    """Bytes by device, with each mapped file counted once."""
    used: Counter[str] = Counter()
    files: Counter[str] = Counter()
    for footprint in footprints:
        used += Counter(footprint.own())
        files |= Counter(footprint.shared)
    return dict(used + Counter({HOST: files.total()}))


def share_out(size: int, weights: Mapping[str, float]) -> dict[str, int]:
    whole = sum(weights.values())
    if whole <= 0:
        return dict.fromkeys(weights, size // max(len(weights), 1))
    return {name: round(size * weight / whole) for name, weight in weights.items()}


def device_name(written: str | int) -> str:
    """`gpu0` for 0, `CUDA0` or `cuda:0`; `host` for `cpu` or `ram`."""
    name = str(written).strip().lower()
    if name in (HOST, "cpu", "ram", "system"):
        return HOST
    if name.startswith(REMOTE):
        return REMOTE + str(written).strip()[len(REMOTE) :]
    if found := re.fullmatch(r"(?:gpu|cuda|vulkan|rocm|sycl|mtl)?[:_ -]?([0-9]{1,3})", name):
        return f"gpu{int(found[1])}"
    raise ConfigError(
        f"memory names the device {written!r}. Write host, gpu0, gpu1 and so on, or rpc:HOST:PORT."
    )


def stated(memory: int | Mapping[str, int] | None, estimated: Footprint) -> Footprint:
    """Apply a profile's `memory:`. One size is its GPU memory, or with no GPU its host memory."""
    if memory is None:
        return estimated
    if isinstance(memory, int):
        on_gpus = {name: size for name, size in estimated.private.items() if name != HOST}
        sizes = share_out(memory, on_gpus) or {HOST: memory}
    else:
        sizes = {device_name(name): size for name, size in memory.items()}
    shared = {} if HOST in sizes else estimated.shared
    kept = {HOST: estimated.private.get(HOST, 0)} if set(sizes) - {HOST} else estimated.private
    return replace(estimated, private={**kept, **sizes}, shared=shared, source="stated")
