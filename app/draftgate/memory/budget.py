"""How much memory backends may take, and which of them fit together."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from draftgate.engine.process.devices import REMOTE
from draftgate.errors import ConfigError
from draftgate.memory.devices import Devices
from draftgate.memory.footprint import GIB, HOST, MIB, Footprint, device_name, share_out, total

GPU_MARGIN = 256 * MIB  # CUDA's scratch pools grow after the load
MAX_HOST_MARGIN = 4 * GIB


@dataclass(frozen=True, slots=True)
class Budget:
    limits: Mapping[str, int]
    in_host: tuple[str, ...] = ()  # integrated GPUs, whose use counts against the host too

    @classmethod
    def create(cls, memory: str | int | Mapping[str, int], devices: Devices) -> "Budget":
        """`memory` is the config's setting. Read `devices` before any backend starts."""
        gpus = [gpu for gpu in devices.gpus if gpu.total]
        margin = min(devices.host_total // 20, MAX_HOST_MARGIN)
        limits = {HOST: max(devices.host_free - margin, 0)}
        limits |= {gpu.name: max((gpu.free or 0) - GPU_MARGIN, 0) for gpu in gpus}
        for gpu in devices.remote:
            limits[gpu.name] = limits.get(gpu.name, 0) + max((gpu.free or 0) - GPU_MARGIN, 0)
        in_host = tuple(gpu.name for gpu in gpus if gpu.in_host)
        if isinstance(memory, int):
            usable = {gpu.name: gpu.total for gpu in devices.visible({}) if gpu.total}
            usable = {} if set(usable) <= set(in_host) else usable
            limits |= share_out(memory, usable) or {HOST: memory}
        elif not isinstance(memory, str):
            unified = {gpu.name for gpu in devices.gpus if not gpu.total}
            for written, size in memory.items():
                name = HOST if device_name(written) in unified else device_name(written)
                if name not in limits and not name.startswith(REMOTE):  # a peer may be down
                    raise ConfigError(
                        f"memory names {written}, but the devices here are {', '.join(limits)}. "
                        "Remove it, or check that nvidia-smi lists that GPU."
                    )
                limits[name] = size
        return cls(limits, in_host)

    def excess(self, footprints: Iterable[Footprint]) -> dict[str, int]:
        """Bytes beyond the limit, for each device that these would overfill."""
        used = total(footprints)
        used[HOST] = used.get(HOST, 0) + sum(used.get(name, 0) for name in self.in_host)
        over = {name: used.get(name, 0) - limit for name, limit in self.limits.items()}
        return {name: size for name, size in over.items() if size > 0}

    def fits(self, footprints: Iterable[Footprint]) -> bool:
        """Whether these may run together. One that has a device to itself may always try."""
        footprints = list(footprints)
        peers = [peer for footprint in footprints for peer in footprint.peers]
        if len(set(peers)) < len(peers):
            return False  # an RPC server takes one client at a time, and a second one hangs
        users = Counter(name for footprint in footprints for name in footprint.by_device())
        return all(users[name] < 2 for name in self.excess(footprints))


def after_out_of_memory(
    footprint: Footprint, others: Iterable[Footprint], budget: Budget
) -> Footprint:
    """Raise a footprint until it no longer fits beside the backends it failed to load with."""
    others = list(others)
    theirs, together = total(others), total([footprint, *others])
    contested = [name for name in budget.limits if name in theirs and name in footprint.by_device()]
    if not contested:
        return footprint
    # Host allocations rarely fail, so a GPU is the likelier cause even where it looks roomier.
    suspects = [name for name in contested if name != HOST] or contested
    device = min(suspects, key=lambda name: budget.limits[name] - together[name])
    room = max(budget.limits[device] - together[device], 0)
    need = footprint.own().get(device, 0) + room + GPU_MARGIN
    return replace(footprint, floor={**footprint.floor, device: need})
