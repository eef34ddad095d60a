"""Hand the measurements to the router, through the speeds that a gateway stores."""

from collections.abc import Sequence

from draftgate.bench.tune.cells import is_trusted
from draftgate.bench.tune.sweep import Subject
from draftgate.policy.types import Situation
from draftgate.pool.models.stored import restore_router, store_router
from draftgate.state.store import Store


def seed_store(store: Store, subjects: Sequence[Subject]) -> None:
    """Add one model's new runs to what is known of its profiles."""
    model = subjects[0].plan.model
    subjects = [subject for subject in subjects if not subject.trial]
    plans = {subject.plan.name: subject.plan for subject in subjects}
    router = restore_router(store, model, plans)
    conversation = 0
    for subject in subjects:
        plan = subject.plan
        if subject.load_seconds:
            router.observe_load(plan.name, subject.load_seconds)
        for run in (run for run in subject.runs if not run.seeded):
            conversation += 1
            for sample in filter(is_trusted, run.samples):
                seen = sample.observation
                situation = Situation(
                    conversation,
                    context=seen.prompt_tokens + seen.cached_tokens,
                    turn=int(sample.turn == "follow-up"),
                    content=run.step.content,
                    temperature=run.step.temperature,
                )
                router.seed(plan.name, situation, seen)
            run.seeded = True
    store_router(store, model, plans, router)
