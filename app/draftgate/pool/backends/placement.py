"""Which backends fit together, and which give way when one more must load."""

from collections.abc import Iterable

from draftgate.memory import Budget
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import ServedModel


class Placement:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.models_max = 0  # 0: no limit
        # Each backend's model. A retired backend stays until it has stopped.
        self.models: dict[Backend, ServedModel] = {}
        self.incoming: Backend | None = None  # loads once its victims have drained
        self.reloading: set[Backend] = set()  # degraded, and stop once they have drained
        self.holds_back = False  # idle work decides what loads

    @property
    def backends(self) -> list[Backend]:
        return list(self.models)

    def forget_replaced(self) -> None:
        for backend, model in list(self.models.items()):
            if not backend.holds_memory and model.backends.get(backend.name) is not backend:
                del self.models[backend]

    def holders(self) -> list[Backend]:
        return [b for b in self.backends if b.holds_memory or b is self.incoming]

    def fit_together(self, backends: Iterable[Backend]) -> bool:
        backends = list(backends)
        models = {self.models[backend] for backend in backends}
        groups = [model.config.group for model in models if model.config.group]
        if 0 < self.models_max < len(models) or len(set(groups)) < len(groups):
            return False
        return self.budget.fits(backend.footprint for backend in backends)

    def note_eviction(self, backend: Backend) -> None:
        """A model that lost its last process to another waits for a request, if it is on demand."""
        model = self.models[backend]
        is_gone = not model.waiting and model not in map(self.models.get, self.holders())
        if is_gone and (self.models_max or not model.config.preload):
            model.note_unload()

    def is_degraded(self, model: ServedModel) -> bool:
        return any(b.degraded and b.state is State.READY for b in model.backends.values())

    def victims(self, target: Backend) -> list[Backend]:
        """The least that must stop for `target` to load. Alone, it is always tried."""
        others = [backend for backend in self.holders() if backend is not target]
        if target.life.loads_alone:
            return others
        return self._not_fitting([target], self._most_wanted_first(others, target))

    def fits_meanwhile(self, backend: Backend, victims: list[Backend]) -> bool:
        """Whether it can load while these drain, and stay once the incoming one has loaded."""
        holders = self.holders()
        if backend in holders or any(b.life.loads_alone for b in (backend, *holders)):
            return False
        now = [b for b in holders if b.holds_memory]
        later = [b for b in holders if b not in victims]
        return self.fit_together([backend, *now]) and self.fit_together([backend, *later])

    def surplus(self) -> list[Backend]:
        """What no longer fits, as backends have measured larger or the budget has shrunk."""
        holders = [backend for backend in self.backends if backend.holds_memory]
        if self.fit_together(holders):
            return []
        return self._not_fitting([], self._most_wanted_first(holders, None))

    def _not_fitting(self, staying: list[Backend], others: list[Backend]) -> list[Backend]:
        left_out: list[Backend] = []
        for backend in others:
            (staying if self.fit_together([*staying, backend]) else left_out).append(backend)
        return left_out

    def _most_wanted_first(self, others: list[Backend], target: Backend | None) -> list[Backend]:
        # A model loses a spare profile before another loses its only one.
        most_used = {
            self.models[b]: b
            for b in sorted(others, key=lambda b: (not b.retired, b.last_used, self._worth(b)))
        }

        def claim(backend: Backend) -> tuple[bool, bool, bool, float, float]:
            model = self.models[backend]
            return (
                not backend.retired and backend.cutoff is None,
                target is None or model is not self.models[target],
                most_used[model] is backend,
                model.last_used,
                model.worth(backend),
            )

        return sorted(others, key=claim, reverse=True)

    def next_to_preload(self, now: float) -> Backend | None:
        """The most useful backend that can load without stopping any other."""
        if self.holds_back:
            return None
        due = [
            b
            for b, m in self.models.items()
            if _is_idle(b) and m.wanted and not m.is_pinned_only(b.name)
        ]
        holders = self.holders()
        # One that is about to restart keeps its place.
        reserved = [b for b in due if b.life.deaths and not b.may_load(now)]
        served = {self.models[backend] for backend in holders}

        def urgency(backend: Backend) -> tuple[bool, bool, float, float]:
            model = self.models[backend]
            launch = backend.plan.launch
            # With -c unset the first load decides the context, so it must be the user's own.
            decides = model.defaults is None and not (launch and launch.args.has("-c"))
            decides = decides and not (model.winner and model.allocation)
            return (
                not backend.life.deaths,
                model in served,
                0 if model in served else -model.last_asked,  # the one in use returns first
                0 if decides else -model.worth(backend),
            )

        for backend in sorted((b for b in due if b.may_load(now)), key=urgency):
            beside = holders + reserved
            fits = not backend.life.loads_alone and self.fit_together([backend, *beside])
            if fits or not beside:
                return backend
        return None

    def _worth(self, backend: Backend) -> float:
        return self.models[backend].worth(backend)


def _is_idle(backend: Backend) -> bool:
    return not backend.attached and not backend.retired and backend.state is State.STOPPED
