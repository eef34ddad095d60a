"""Whether a backend drafts, and whether a request can tell it not to."""

from dataclasses import dataclass

NOT_DRAFTING = "it is healthy but does not draft, so it runs as off does. Run `draftgate doctor`"
DRAFTS_UNASKED = "it drafts although no flag asks it to. Look for a config.ini of llama.cpp's"
UNDRAFTED_LIMIT = 1000  # tokens that a draft model may let pass without one draft


@dataclass(frozen=True, slots=True)
class Drafting:
    probed: bool = False
    toggles: bool = False
    undrafted: int = 0  # tokens since its last draft
    probe_fault: str | None = None

    @property
    def fault(self) -> str | None:
        return NOT_DRAFTING if self.undrafted > UNDRAFTED_LIMIT else self.probe_fault
