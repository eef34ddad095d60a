"""What a load has shown of a profile's memory."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from draftgate.state.base import Stored

Bytes = Annotated[int, Field(ge=0, strict=True)]


class FootprintState(Stored):
    private: dict[str, Bytes]  # by device
    shared: dict[str, Bytes]  # by the path of a mapped file
    source: Literal["estimated", "stated", "measured"]
    gpus: list[str]


class DeviceUse(NamedTuple):
    weights: int  # bytes of the target's
    total: int  # bytes of every buffer, a drafter's included
    free: int  # bytes before the load, or 0 where the log does not say


class AllocationState(NamedTuple):
    """The first two releases stored only the first four values."""

    defaults: list[str]
    context: int
    slots: int
    gpu_layers: int
    devices: dict[str, DeviceUse] = {}
    on_cpu: int = 0
    unused: int = 0
    short_since: float | None = None
