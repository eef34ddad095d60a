"""Hand the measurements to the router, through the speeds that a gateway stores."""

from collections.abc import Sequence
from contextlib import suppress

from draftgate.bench.tune.cells import is_trusted
from draftgate.bench.tune.sweep import Subject
from draftgate.routing.router import Router
from draftgate.routing.types import Situation
from draftgate.telemetry.store import Store


def seed_store(store: Store, subjects: Sequence[Subject]) -> None:
    """Add one model's new runs to what is known of its profiles."""
    subjects = [subject for subject in subjects if not subject.trial]
    router = Router([subject.plan.profile for subject in subjects])
    conversation = 0
    for subject in subjects:
        plan = subject.plan
        if (stored := store.get("profiles", plan.key, "speeds")) is not None:
            with suppress(ValueError):
                router.restore_profile(plan.name, stored)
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
    for subject in subjects:
        if subject.runs:
            store.put("profiles", subject.plan.key, speeds=router.export_profile(subject.plan.name))
