"""How much a server keeps of the conversations that it is not working on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from draftgate.engine.args.llama_args import LlamaArgs

FLAG = "--cache-ram"
MIB = 2**20
USUAL_MIB = 8192
# The shortest answer that leaves more than its prompt in the cache. On a hybrid model, some builds
# abort at a prompt that is exactly what they hold, as a request that is sent again would be.
PAST_THE_PROMPT = 2
# A prompt that begins with this share of a cache takes it over, and the rest of that cache is lost.
OVERWRITES_A_SLOT, TAKES_A_SAVED_PROMPT = 0.5, 0.25


@dataclass(frozen=True, slots=True)
class PromptCache:
    """The defaults stand for a cache of which nothing is known, in which every prompt fits."""

    limit: int = USUAL_MIB * MIB  # bytes
    in_slots: int = 1  # the latest conversations, which stay in their slots
    makes_room_first: bool = False  # for a slot's content, before it looks for the next prompt
    bytes_per_token: float = 0.0
    measured: Mapping[int, int] = field(default_factory=dict)  # bytes by tokens, as logged so far

    def size(self, tokens: int) -> int:
        """Checkpoints can outweigh the tokens, and only the log tells what they take."""
        nearest = min(self.measured, key=lambda known: abs(known - tokens), default=0)
        size = self.measured.get(nearest, 0)
        per_token = self.bytes_per_token or size / max(1, nearest)
        return max(1, round(size + per_token * (tokens - nearest)))


def limit_of(args: LlamaArgs, kv_bytes: int) -> int:
    mib = USUAL_MIB if (given := args.integer(FLAG)) is None else given
    # With no limit in bytes, it keeps as many tokens as the KV cache has.
    return mib * MIB if mib >= 0 else kv_bytes or USUAL_MIB * MIB


def clears_idle_slots(args: LlamaArgs) -> bool:
    """Whether idle slots move to the prompt cache. Ask only where slots share their KV cache."""
    return args.integer(FLAG) != 0 and args.switch("--cache-idle-slots") is not False
