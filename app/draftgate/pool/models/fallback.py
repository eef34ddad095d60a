"""What a model was before a reload, kept until what replaced it has had time to load."""

from dataclasses import dataclass
from typing import Self

from draftgate.config.schema import Config, ModelConfig
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.profiles import ProfileSet

# A profile that does not fit beside the others has its first load only when it is needed.
KEPT_FOR = 3600.0


@dataclass(frozen=True, slots=True)
class Fallback:
    config: ModelConfig
    profile_set: ProfileSet
    sound: frozenset[str]  # the profiles that had not failed
    until: float

    @classmethod
    def of(cls, model: ServedModel, config: Config, now: float) -> Self:
        backends = model.backends.items()
        binary = model.config.llama_server or config.llama_server
        return cls(
            model.config.model_copy(update={"llama_server": binary}),
            ProfileSet(model.plans, {name: b.footprint for name, b in backends}, model.searcher),
            frozenset(name for name, b in backends if not (b.life.is_in_doubt or b.plan.parent)),
            now + KEPT_FOR,
        )

    def is_needed_after(self, backend: Backend, now: float) -> bool:
        """Whether this is a changed profile that has failed its first load."""
        has_failed = backend.state is State.FAILED and backend.life.ready_since is None
        if not has_failed or backend.attached or backend.name not in self.sound:
            return False
        return now < self.until and not self.profile_set.plans[backend.name].runs_like(backend.plan)
