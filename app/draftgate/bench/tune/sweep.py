"""Every step of every profile, one server at a time, within the time budget."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from draftgate import clock
from draftgate.bench.tune import pacing
from draftgate.bench.tune.client import Client
from draftgate.bench.tune.cliffs import find_cliff
from draftgate.bench.tune.grid import Limits, Settings, Step, plan_steps
from draftgate.bench.tune.progress import Progress
from draftgate.bench.tune.prompts import Writer
from draftgate.bench.tune.runs import Runner
from draftgate.bench.tune.samples import Journal, Run, Sample
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client.server import LoadError, Server
from draftgate.engine.client.upstream import UpstreamError
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.models.plan import ProfilePlan
from draftgate.prompts.filler import Filler

ASSUMED_CONTEXT = 8192  # tokens, of an attached server that does not say
ASSUMED_SLOTS = 4
MAX_FAILURES = 3  # of one profile; each costs a load
PASSES = 3  # over the profiles; a later one spends the time that others have left


@dataclass(slots=True, eq=False)
class Subject:
    """A profile under test, and what has come of it."""

    plan: ProfilePlan
    key: str
    trial: bool  # a draft length that the config does not have
    runs: list[Run]
    steps: list[Step] | None = None  # known once it has loaded
    failed: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    load_seconds: float | None = None


class Sweep:
    def __init__(
        self,
        workspace: Workspace,
        subjects: Sequence[Subject],
        settings: Settings,
        filler: Filler,
        journal: Journal,
        progress: Progress,
    ) -> None:
        self._workspace = workspace
        self._subjects = subjects  # each model's baseline first: the others are judged by it
        self._settings = settings
        self._filler = filler
        self._journal = journal
        self._progress = progress
        self._defaults: dict[str, LlamaArgs] = {}
        self._began = clock.now()
        self._end = self._began + settings.budget

    async def run(self) -> None:
        """Each profile gets an even share of the time left. What a fast one saves is handed on."""
        for _ in range(PASSES):
            waiting = [s for s in self._subjects if not s.error]
            while waiting := [s for s in waiting if self._is_worth_loading(s)]:
                share = (self._end - clock.now()) / len(waiting)
                subject = waiting.pop(0)
                if subject.steps is None or self._next(subject, self._end - clock.now()):
                    await self._measure(subject, clock.now() + share)

    def pending(self, subject: Subject) -> list[Step]:
        if subject.error:
            return []
        baseline = self._baseline(subject)
        done = {run.step for run in subject.runs}
        steps = subject.steps if subject.steps is not None else self._first(subject).steps
        steps = list(steps or ())
        cliff = find_cliff(subject.runs, baseline)
        if edge := cliff and cliff.next_step(self._settings.tokens):
            steps.insert(sum(step.run == 0 for step in steps), edge)
        return [
            step
            for step in steps
            if step not in done
            and not any(step.depth >= f.depth and step.streams >= f.streams for f in subject.failed)
            and not pacing.is_hopeless(step, subject.runs, baseline)
        ]

    def is_finished(self, subject: Subject) -> bool:
        planned = subject.steps is not None or self._first(subject).steps is not None
        return bool(subject.error) or (planned and not self.pending(subject))

    def _first(self, subject: Subject) -> Subject:
        return next(s for s in self._subjects if s.plan.model == subject.plan.model)

    def _baseline(self, subject: Subject) -> list[Run]:
        first = self._first(subject)
        return first.runs if first.plan.baseline and first is not subject else []

    def _is_worth_loading(self, subject: Subject) -> bool:
        left = self._end - clock.now() - (subject.load_seconds or 0)
        if subject.error or left <= 0:
            return False
        costs = (pacing.expected_seconds(step, subject.runs) for step in self.pending(subject))
        return subject.steps is None or any(cost < left for cost in costs)

    def _next(self, subject: Subject, seconds: float) -> Step | None:
        """The first step that should end in time, and that has something to be compared with."""
        unmatched = set(self.pending(self._first(subject)) if self._baseline(subject) else ())
        for step in self.pending(subject):
            if step not in unmatched and pacing.expected_seconds(step, subject.runs) < seconds:
                return step
        return None

    async def _measure(self, subject: Subject, deadline: float) -> None:
        """Load, and load again after a failure, which may have left the server dead or stuck."""
        plan = subject.plan
        while not subject.error:
            self._progress.doing(f"{plan.label}: loading")
            try:
                server = await self._workspace.start(plan, self._defaults.get(plan.model))
            except LoadError as error:
                self._give_up(subject, f"did not start: {error}")
                return
            try:
                if await self._take_steps(subject, server, deadline):
                    return
            except UpstreamError as error:
                self._give_up(subject, f"did not answer a short request: {error}")
            finally:
                await server.stop()
            if self._next(subject, deadline - clock.now() - server.load_seconds) is None:
                return

    async def _take_steps(self, subject: Subject, server: Server, deadline: float) -> bool:
        """False after a failure."""
        runner = await self._prepare(subject, server)
        baseline, label = self._baseline(subject), subject.plan.label
        while step := self._next(subject, self._time_for(subject, deadline)):
            self._progress.doing(f"{label}: {step}")
            patience = pacing.patience_for(step, baseline, self._settings.tokens)
            began = clock.now()
            try:
                async with asyncio.timeout(self._end - began):
                    samples = await runner.run(step, patience)
            except TimeoutError:
                break
            except UpstreamError as error:
                await self._note_failure(subject, step, server, error)
                return False
            run = Run(subject.key, step, samples, clock.now() - began, clock.unix_time())
            subject.runs.append(run)
            await asyncio.to_thread(self._journal.add, run)
            self._forecast()
            self._progress.result(f"{label}: {step}: {_summary(samples)}")
        return True

    def _time_for(self, subject: Subject, deadline: float) -> float:
        """A load that has used up the profile's share still buys one step."""
        return (deadline if subject.runs else self._end) - clock.now()

    async def _prepare(self, subject: Subject, server: Server) -> Runner:
        plan, config, facts = subject.plan, self._workspace.config, server.facts
        if server.child:
            self._defaults.setdefault(plan.model, server.resolved_defaults())
            subject.load_seconds = server.load_seconds
        served = plan.config.model or (
            plan.model if plan.model in facts.models else next(iter(facts.models), plan.model)
        )
        client = Client(
            server.upstream, served, facts.dialect, config.prefill_timeout, config.stall_timeout
        )
        if subject.steps is None:
            subject.steps, subject.notes = plan_steps(self._settings, _limits(plan, server))
            if not facts.context:
                note = f"it does not state its context, so {ASSUMED_CONTEXT} is assumed."
                subject.notes.append(note)
            if server.child and (warning := server.child.log.warning()):
                subject.notes += [f"{warning}."]
        await client.warm_up()
        note = "it has no tokenizer, so prompts are shorter than their depth."
        if not client.tokenizes and note not in subject.notes:
            subject.notes.append(note)
        tokens = self._settings.tokens
        return Runner(client, Writer(self._filler, client.count, client.template_tokens, tokens))

    async def _note_failure(
        self, subject: Subject, step: Step, server: Server, error: UpstreamError
    ) -> None:
        cause = str(error)
        if server.child:
            await asyncio.wait([server.child.ended], timeout=0.5)
            cause = server.child.describe_end() if server.child.ended.done() else cause
        subject.failed.append(step)
        subject.notes.append(f"it failed at {step}, and nothing as deep was tried again: {cause}.")
        self._progress.say(f"{subject.plan.label}: {step}: {cause}")
        if len(subject.failed) >= MAX_FAILURES:
            self._give_up(subject, f"failed {MAX_FAILURES} times")

    def _give_up(self, subject: Subject, why: str) -> None:
        subject.error = why
        self._progress.say(f"{subject.plan.label} {why}")

    def _forecast(self) -> None:
        left = 0.0
        for subject in self._subjects:
            runs = subject.runs or self._first(subject).runs
            left += sum(pacing.expected_seconds(step, runs) for step in self.pending(subject))
            left += (self._first(subject).load_seconds or 0) if subject.steps is None else 0
        now = clock.now()
        self._progress.forecast(now - self._began, min(left, self._end - now))


def _limits(plan: ProfilePlan, server: Server) -> Limits:
    facts = server.facts
    slots = facts.slots if facts.dialect.has_native_routes or plan.config.slots else ASSUMED_SLOTS
    return Limits(facts.context or ASSUMED_CONTEXT, slots, server.shares_context)


def _summary(samples: Sequence[Sample]) -> str:
    speeds = (sample.observation.tokens_per_second for sample in samples)
    flaws = dict.fromkeys(sample.flaw for sample in samples if sample.flaw)
    figures = ", ".join(f"{speed:.1f}" if speed else "-" for speed in speeds)
    return ", ".join([f"{figures} tok/s", *flaws])
