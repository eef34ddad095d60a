"""What the user's own command came to, which no derived profile may have less of."""

from dataclasses import dataclass
from typing import Any, Self

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.server import Server


@dataclass(frozen=True, slots=True)
class Allocation:
    defaults: LlamaArgs  # that llama-server resolved, such as the context that --fit chose
    context: int
    slots: int
    gpu_layers: int

    @classmethod
    def of(cls, server: Server, defaults: LlamaArgs) -> Self:
        layers = server.child.log.gpu_layers() if server.child else 0
        return cls(defaults, server.facts.context or 0, server.facts.slots, layers)

    def lost_in(self, server: Server) -> str | None:
        theirs = self.of(server, self.defaults)
        for name, have, need in (
            ("tokens of context", theirs.context, self.context),
            ("slots", theirs.slots, self.slots),
            ("layers on the GPU", theirs.gpu_layers, self.gpu_layers),
        ):
            if have < need:
                return f"it would have {have} {name}, where the command has {need}"
        return None

    def to_json(self) -> list[Any]:
        return [self.defaults.tokens, self.context, self.slots, self.gpu_layers]

    @classmethod
    def from_json(cls, data: Any) -> Self | None:
        match data:
            case [[*words], int(context), int(slots), int(layers)]:
                return cls(LlamaArgs(map(str, words)).only("-c", "-fa"), context, slots, layers)
        return None
