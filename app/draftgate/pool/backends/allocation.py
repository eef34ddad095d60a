"""What one load was given: context, slots and room on each device. Later loads are held to it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from draftgate import clock
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.server import Server
from draftgate.engine.process.buffers import LoadedModel, on_devices
from draftgate.engine.process.devices import REMOTE
from draftgate.memory.footprint import MIB
from draftgate.state.memory import AllocationState, DeviceUse

# Free memory is never quite the same twice, so `--fit` may move a little without harm:
MORE_ON_CPU = 0.05  # of the weights that were on the CPU already, which set the pace
SHIFTED = 0.1  # of one device's weights, to another device
LESS_CONTEXT = 0.05
FREE_NOISE = 128 * MIB  # a desktop's use of its GPU varies by this much
# Seconds. A neighbour that has held its memory for a day is taken to be there for good.
LAPSES_AFTER = 24 * 3600.0


@dataclass(frozen=True, slots=True)
class Allocation:
    defaults: LlamaArgs  # that llama-server resolved, such as the context that --fit chose
    context: int
    slots: int
    gpu_layers: int
    devices: Mapping[str, DeviceUse] = field(default_factory=dict)  # as `device_of` names them
    on_cpu: int = 0  # bytes of the target's weights
    unused: int = 0  # bytes of the target's file that were not loaded
    short_since: float | None = None  # Unix time since which the command has had less than this

    @classmethod
    def of(cls, server: Server, defaults: LlamaArgs) -> Self:
        models = server.models or [LoadedModel()]
        target, weights = models[0], on_devices(models[0].weights)
        total = on_devices(sum((m.weights + m.kv + m.scratch() for m in models), Counter()))
        return cls(
            defaults,
            server.facts.context or 0,
            server.facts.slots,
            target.layers[0] if weights else 0,
            {
                name: DeviceUse(weights[name], total[name], target.free.get(name, 0))
                for name in (*total, *target.free)
            },
            max((target.file_size or 0) - target.unused - weights.total(), 0),
            target.unused,
        )

    @property
    def offloaded(self) -> int:
        """Bytes of the file that are on a GPU or were not loaded, as an unused MTP head is not."""
        return sum(use.weights for use in self.devices.values()) + self.unused

    @property
    def free(self) -> dict[str, int]:
        return {name: use.free for name, use in self.devices.items()}

    def missing_in(self, load: "Allocation") -> list[str]:
        """The devices that held weights, and that `load` did not find."""
        return [n for n, use in self.devices.items() if use.weights and n not in load.devices]

    def weights_lost_in(self, load: "Allocation", theirs: str) -> str | None:
        """A clause. `theirs` says whose allocation this is, as in "the command has"."""
        allowed = MORE_ON_CPU * self.on_cpu + self.offloaded / 1000  # the log rounds its sizes
        has_lost = self.offloaded - load.offloaded > allowed
        if load.gpu_layers < self.gpu_layers and (has_lost or not self.devices):
            return f"it has {load.gpu_layers} layers on the GPU, where {theirs} {self.gpu_layers}"
        for name, use in self.devices.items():
            have = load.devices[name].weights if name in load.devices else 0
            lost = use.weights - have - max(load.unused - self.unused, 0)
            if lost > (0 if has_lost else max(SHIFTED * use.weights, allowed)):
                sizes = f"{have / MIB:.0f} MiB of weights on {name}"
                return f"it has {sizes}, where {theirs} {use.weights / MIB:.0f} MiB"
        return None

    def lost_in(self, load: "Allocation", theirs: str) -> str | None:
        if load.context < self.context * (1 - LESS_CONTEXT):
            return f"it has {load.context} tokens of context, where {theirs} {self.context}"
        if load.slots < self.slots:
            return f"it has {load.slots} slots, where {theirs} {self.slots}"
        return self.weights_lost_in(load, theirs)

    def is_less_than(self, other: "Allocation") -> bool:
        return self.context < other.context or self.offloaded < other.offloaded

    def more_free_than(self, later: Mapping[str, int]) -> dict[str, int]:
        """What was free on each device where another program has taken memory since."""
        return {n: was for n, was in self.free.items() if 0 < later.get(n, 0) < was - FREE_NOISE}

    def renewed_by(self, load: "Allocation") -> Self:
        """After a load that lost nothing: what is free now has been shown to be enough."""
        devices = {
            name: use._replace(free=load.devices.get(name, use).free)
            for name, use in self.devices.items()
        }
        return replace(self, devices=devices, short_since=None)

    def has_lapsed(self) -> bool:
        return self.short_since is not None and clock.unix_time() - self.short_since > LAPSES_AFTER

    def to_json(self) -> list[Any]:
        devices = {name: list(use) for name, use in self.devices.items()}
        rest = [devices, self.on_cpu, self.unused, self.short_since]
        return [self.defaults.tokens, self.context, self.slots, self.gpu_layers, *rest]

    @classmethod
    def from_json(cls, data: Any) -> Self | None:
        try:
            state = TypeAdapter(AllocationState).validate_python(data)
        except ValidationError:
            return None
        return cls(LlamaArgs(state.defaults).only("-c", "-fa"), *state[1:])


@dataclass(frozen=True, slots=True)
class Shortage:
    """What a load lacked through no fault of its profile: a device, or memory on one."""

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
