"""What a load lacked through no fault of its profile: a device, or memory on one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from draftgate.engine.process.devices import REMOTE


@dataclass(frozen=True, slots=True)
class Shortage:
    cause: str  # a clause
    missing: tuple[str, ...] = ()  # devices, as `device_of` names them
    # For each device that was seen to have less free than at the first load: the bytes it had then.
    wanted_free: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of_devices(cls, missing: Iterable[str]) -> Self | None:
        names = tuple(dict.fromkeys(missing))
        clauses = (
            f"the RPC server {name.removeprefix(REMOTE)} does not answer"
            if name.startswith(REMOTE)
            else f"the device {name} has gone"
            for name in names
        )
        return cls(" and ".join(clauses), names) if names else None

    @classmethod
    def of_a_connection(cls, peers: Sequence[str]) -> Self:
        """llama-server does not say which of its RPC servers it has lost."""
        return cls(f"the connection to the RPC server {' or '.join(peers)} was lost")

    @property
    def has_outside_cause(self) -> bool:
        return bool(self.missing or self.wanted_free)
