"""Launches each profile, one at a time, and sees what it does."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from draftgate.config.schema import Config
from draftgate.doctor.findings import Finding, error, note, warning
from draftgate.doctor.machine import CUDA_FIX, peer_is_down
from draftgate.doctor.profiles import REREAD
from draftgate.engine.args import flags
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.client import handoff_probe, probe
from draftgate.engine.client.server import LoadError, Server
from draftgate.engine.client.slots import SUFFIX
from draftgate.engine.client.upstream import UpstreamError
from draftgate.engine.process.child_log import ChildLog
from draftgate.engine.process.devices import unreachable_peers
from draftgate.policy.types import Observation
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.models.plan import ProfilePlan
from draftgate.state.probes import Moved

SLOWER = 0.75  # of off's speed; a short run's noise stays above it
TOGGLE_WORKS = "toggle-works"
RUNS = 3
RUN_TOKENS = 48
QUICK_SECONDS = 2.0  # a slower first run is evidence enough


async def try_profiles(config: Config, say: Callable[[str], None]) -> list[Finding]:
    findings: list[Finding] = []
    async with Workspace.open(config, "doctor") as workspace:
        for plans in workspace.plans.values():
            trial = _ModelTrial(workspace)
            # `off` goes first, so that a drafter is not blamed for a fault of the model.
            for plan in sorted(plans.values(), key=lambda plan: not plan.baseline):
                say(f"{'Starting' if plan.launch else 'Calling'} {plan.label}")
                findings += [finding.at(plan.label) for finding in await trial.run(plan)]
    return findings


@dataclass
class _ModelTrial:
    workspace: Workspace
    defaults: LlamaArgs | None = None
    baseline_speed: float | None = None
    # By cache layout: the first profile that had it, and whether it could save a slot.
    saved: dict[str, tuple[str, bool]] = field(default_factory=dict)

    async def run(self, plan: ProfilePlan) -> list[Finding]:
        try:
            server = await self.workspace.start(plan, self.defaults)
        except LoadError as fault:
            return [self._load_failure(plan, fault)]
        if server.child is None:
            return [note("attached", f"{plan.config.url} answers.")]
        try:
            if self.defaults is None:
                self.defaults = server.resolved_defaults()
            findings = list(_from_log(server, server.child.log))
            if not server.args.generates():
                return [*findings, note("loads", "It loads.")]
            return findings + await self._exercise(plan, server, server.child.log)
        finally:
            await server.stop()

    def _load_failure(self, plan: ProfilePlan, fault: LoadError) -> Finding:
        if plan.launch is None:
            cause, _, fix = str(fault).rpartition(". ")
            return error("unreachable", f"{cause}.", f"{fix}.")
        what = "The drafter" if self.defaults is not None and not plan.baseline else "It"
        if said := fault.log.unknown_format():
            return error(
                "needs-fork",
                f"{what} fails to load, as this build does not know its format: {said}",
                "Set llama_server to a newer llama.cpp, or to the fork that the file's model card "
                "names.",
            )
        if fault.out_of_memory:
            cause = f"{what} does not fit in memory, even alone: {fault}"
            fix = "Free the GPU, or use a smaller -c, a lower -ngl or --n-cpu-moe."
            return error("out-of-memory", cause, fix)
        logs = self.workspace.config.state_dir / "logs"
        fix = f"Correct what that line names. The whole log is in {logs}."
        return error("load-failed", f"{what} fails to load: {fault}", fix)

    async def _exercise(self, plan: ProfilePlan, server: Server, log: ChildLog) -> list[Finding]:
        run = await _best_run(server)
        if run is None or run.tokens_per_second is None:
            cause = f"It loads, but gave no 16 tokens within {probe.PROBE_TIMEOUT:.0f} s."
            fix = "Run the same command without draftgate, and read its output at a request."
            return [error("no-answer", cause, fix)]
        if plan.baseline:
            self.baseline_speed = self.baseline_speed or run.tokens_per_second
            cause = f"It decodes {run.tokens_per_second:.1f} tok/s on short prose."
            findings = [note("speed", cause)]
        elif run.drafted or await probe.probe_drafting(server) is not False:
            findings = [self._compared(server, run, run.tokens_per_second), *await _toggle(server)]
        else:
            findings = [_never_drafts(log)]
        toggles = any(finding.code == TOGGLE_WORKS for finding in findings)
        return findings + await self._handoff(plan, server, log, toggles=toggles)

    def _compared(self, server: Server, run: Observation, speed: float) -> Finding:
        seen = f"{speed:.1f} tok/s on short prose"
        if self.baseline_speed:
            seen += f", {speed / self.baseline_speed:.2f} times off's {self.baseline_speed:.1f}"
        if run.acceptance is not None:
            seen += f", with {run.acceptance:.0%} of its drafts accepted"
        # Where it hardly drafted, a gap is noise or some other difference.
        if 4 * run.drafted >= run.generated and speed < SLOWER * (self.baseline_speed or 0):
            fix = (
                "Drafts are accepted but cost too much: put the drafter on the GPU (-ngld 99)"
                if (run.acceptance or 0) > 0.7 and server.args.has(*flags.DRAFTER_SOURCES)
                else "Try shorter drafts or a higher --draft-p-min"
            )
            return warning(
                "slower-than-off",
                f"It is slower than off: {seen}.",
                f"{fix}. `draftgate tune` shows where it wins; the gateway avoids it elsewhere.",
            )
        return note("speed", f"It decodes {seen}.", "`draftgate tune` measures other work too.")

    async def _handoff(
        self, plan: ProfilePlan, server: Server, log: ChildLog, *, toggles: bool
    ) -> list[Finding]:
        if plan.launch is None or not self.workspace.config.handoff:
            return []
        layout = plan.launch.cache_layout
        file = layout + SUFFIX
        if layout not in self.saved:
            self.saved[layout] = plan.name, await handoff_probe.save_probe_cache(server, file)
            return []
        source, is_saved = self.saved[layout]
        window = await handoff_probe.sliding_window(server, plan.launch.cwd)
        with suppress(UpstreamError):
            moved = window and await handoff_probe.probe_handoff(server, f"own{SUFFIX}", window)
            if moved is Moved.CHANGED:
                cause = f"This build answers differently from a restored cache, so {REREAD}."
                fix = "Remove --swa-full, or use another build."
                return [warning("handoff-unsafe", cause, fix)]
        if is_saved and await handoff_probe.restore_probe_cache(server, file):
            return [note("handoff-works", f"Hand-off from {source} works.")]
        cause = f"Hand-off from {source} does not work, so {REREAD}."
        if toggles and self.workspace.plans[plan.model][source].baseline:
            cause = f"Hand-off from {source} does not work, but the toggle needs none."
            return [note("handoff-fails", cause)]
        if log.needs_checkpoints() or server.args.has("--mmproj"):
            usual = "That is usual for hybrid, sliding-window and vision models."
            return [note("handoff-fails", cause, f"{usual} Routing allows for it.")]
        fix = "Give the profiles the same -c, -np, -fa, -ctk and -ctv, and leave room in state_dir."
        return [warning("handoff-fails", cause, fix)]


async def _best_run(server: Server) -> Observation | None:
    """The fastest of a few, since a busy machine only ever slows a run."""
    first = await probe.probe_speed(server, {})
    if first is None or first.decode_seconds > QUICK_SECONDS:
        return first
    runs = [await probe.probe_speed(server, {"n_predict": RUN_TOKENS}) for _ in range(RUNS)]
    return max(filter(None, runs), key=lambda run: run.tokens_per_second or 0, default=None)


async def _toggle(server: Server) -> list[Finding]:
    works = await probe.probe_toggle(server)
    if works:
        cause = "The toggle works: one process serves both this profile and off."
        return [note(TOGGLE_WORKS, cause)]
    cause = "This build has no toggle: it ignores per-request draft settings."
    fix = "None is needed: the gateway runs a process for each profile."
    return [] if works is None else [note("no-toggle", cause, fix)]


def _never_drafts(log: ChildLog) -> Finding:
    why = f" Its log says that {said}." if (said := log.warning()) else ""
    return warning(
        "never-drafts",
        f"It loads but never drafts, even on text that repeats.{why}",
        "Check --spec-type, that the drafter is this model's, and that the least draft length is "
        "below the greatest.",
    )


def _from_log(server: Server, log: ChildLog) -> Iterator[Finding]:
    if peers := unreachable_peers(log.startup):
        yield from map(peer_is_down, peers)
    elif log.cuda_failed():
        yield warning("gpu-unused", "CUDA failed to start, so it serves from the CPU.", CUDA_FIX)
    elif any(target.is_partly_on_cpu for target in server.models[:1]):
        yield warning(
            "partly-on-cpu",
            "Some layers stay on the CPU, which slows every token and drafting most of all.",
            "Use -ngl 99 with a smaller -c or quantization; for a mixture of experts, --n-cpu-moe.",
        )
