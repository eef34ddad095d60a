"""How one server process is started, and which other profiles it can stand in for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from draftgate.engine.binary import BinaryInfo
from draftgate.engine.llama_args import LlamaArgs

# Flags that a binary with the toggle takes per request, and their names there.
_PER_REQUEST = {
    "--draft-max": "speculative.n_max",
    "--draft-min": "speculative.n_min",
    "--draft-p-min": "speculative.p_min",
}
# Two processes can exchange a slot file only where they agree on all of these.
CACHE_LAYOUT = (
    *("-m", "-hf", "-hff", "-mu", "--mmproj", "--lora", "--lora-scaled", "--control-vector"),
    *("-ctk", "-ctv", "-fa", "-np", "--kv-unified", "--no-kv-unified", "--swa-full"),
    *("--rope-scaling", "--rope-scale", "--rope-freq-base", "--rope-freq-scale"),
)
NO_DRAFTING = {"speculative.n_max": 0}


@dataclass(frozen=True, slots=True)
class Launch:
    """How to start one process, but for what the gateway adds."""

    binary: Path
    args: LlamaArgs
    env: Mapping[str, str] = field(repr=False)
    cwd: Path
    info: BinaryInfo = field(compare=False, repr=False)
    cache_layout: str = ""  # equal for processes that can exchange slot files

    @property
    def slots(self) -> int:
        """As far as is known before it has loaded."""
        return max(1, self.args.integer("-np") or 1)

    @property
    def context(self) -> int | None:
        """Tokens that one request may use, where the arguments state them."""
        streams = 1 if self.args.switch("--kv-unified") else self.slots
        return max(0, self.args.integer("-c") or 0) // streams or None

    def toggle_for(self, guest: "Launch") -> dict[str, float] | None:
        """Request fields that make this process run as `guest`; None where none would."""
        if (self.binary, self.env, self.cwd) != (guest.binary, guest.env, guest.cwd):
            return None
        if not guest.args.drafts():
            same = self.args.non_speculative().as_dict() == guest.args.non_speculative().as_dict()
            return dict(NO_DRAFTING) if same else None
        fixed, other = (args.without(*_PER_REQUEST).as_dict() for args in (self.args, guest.args))
        if fixed != other or any(self.args.has(f) > guest.args.has(f) for f in _PER_REQUEST):
            return None
        try:
            return {
                name: float(value) if name.endswith("p_min") else int(value)
                for flag, name in _PER_REQUEST.items()
                if (value := guest.args.value(flag)) is not None
            }
        except ValueError:
            return None
