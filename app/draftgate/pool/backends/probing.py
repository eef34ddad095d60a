"""Find out how a newly loaded backend behaves, before any request reaches it."""

import logging
from collections.abc import Callable

from draftgate import clock
from draftgate.engine.client.handoff_probe import probe_handoff, sliding_window
from draftgate.engine.client.probe import probe_drafting, probe_speed, probe_toggle, speculates
from draftgate.engine.client.server import Server
from draftgate.engine.client.upstream import NoSocket, UpstreamError
from draftgate.policy.types import Observation, Situation
from draftgate.pool.backends.backend import Backend
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.cache.handoff import Handoffs
from draftgate.pool.models.model import ServedModel
from draftgate.pool.models.stored import restore_toggle
from draftgate.state.probes import Moved, StoredMove

log = logging.getLogger(__name__)


class Prober:
    def __init__(
        self, workspace: Workspace, handoffs: Handoffs, is_quiet: Callable[[], bool]
    ) -> None:
        self._workspace = workspace
        self._handoffs = handoffs
        self._is_quiet = is_quiet

    async def examine(self, model: ServedModel, backend: Backend, server: Server) -> None:
        """Only what is not known yet."""
        if self._workspace.config.probe and not backend.drafting.probed:
            log.info("%s: loaded in %.1f s, probing it", backend.label, server.load_seconds)
            await self._drafting(backend, server)
        if self._workspace.config.probe and len(model.plans) > 1:
            await self.time_profiles(model, backend, server)
        if not model.trust.probed and self._handoffs.is_possible(backend):
            await self._handoff(model, backend, server)

    async def time_profiles(self, model: ServedModel, backend: Backend, server: Server) -> None:
        for profile in () if backend.degraded else backend.profiles:
            if profile not in model.plans or model.router.knows(profile) or not self._is_quiet():
                continue
            hosts = [host for host in model.hosts.get(profile, ()) if host.backend is backend]
            seen = await probe_speed(server, hosts[0].fields) if hosts else None
            if seen and self._is_quiet() and profile in model.plans:
                model.router.seed(profile, Situation(0, seen.prompt_tokens), seen, probe=True)
                log.info("%s@%s: probe: %s", model.name, profile, _speeds(seen))

    async def _drafting(self, backend: Backend, server: Server) -> None:
        plan, store = backend.plan, self._workspace.store
        if plan.baseline:
            backend.note_probe(drafts=await speculates(server), toggles=False)
            return
        drafts = await probe_drafting(server)
        toggles = restore_toggle(store, plan)
        if drafts and toggles is None:
            toggles = await probe_toggle(server)
        if toggles is not None:
            store.put("binaries", plan.binary_key, toggle=toggles)
        backend.note_probe(drafts=drafts, toggles=toggles is True)

    async def _handoff(self, model: ServedModel, backend: Backend, server: Server) -> None:
        assert server.child and backend.plan.launch and backend.layout
        window = await sliding_window(server, backend.plan.launch.cwd)
        if window and server.args.has("--swa-full"):
            model.trust.expect(Moved.CHANGED)
        elif server.child.log.needs_checkpoints() and model.trust.steps_back:
            model.trust.expect(Moved.READ_AGAIN)
        store = self._workspace.store
        stored = store.read("models", backend.layout, "moved", StoredMove.model_validate)
        moved = stored.root if stored else None
        if moved is None and backend.plan.launch.generates and self._workspace.config.probe:
            moved = await self._try_a_slot_file(model, backend, server, window)
        if moved:
            store.put("models", backend.layout, moved=moved.value)
            model.trust.take_probe(moved)
        if moved is Moved.CHANGED:
            log.warning(
                "%s: no hand-off, since this llama-server answers differently from a cache that "
                "it has saved and restored. With --swa-full its own prompt cache may do so too.",
                model.name,
            )

    async def _try_a_slot_file(
        self, model: ServedModel, backend: Backend, server: Server, window: int
    ) -> Moved | None:
        try:
            with self._handoffs.files.writing(0) as name:
                return await probe_handoff(server, name, window)
        except NoSocket:
            pass
        except UpstreamError as error:
            log.warning("%s: no hand-off: %s.", backend.label, error)
            if error.status is not None:
                model.trust.miss(clock.now())
            else:
                model.trust.break_down(clock.now())
                await server.stop(grace=0)  # it is dead or stuck, and is loaded again
        return None


def _speeds(seen: Observation) -> str:
    facts = [f"{seen.tokens_per_second or 0:.1f} tok/s"]
    if seen.prefill_seconds:
        facts.append(f"prefill {seen.prompt_tokens / seen.prefill_seconds:.0f} tok/s")
    if seen.acceptance is not None:
        facts.append(f"acceptance {seen.acceptance:.0%}")
    return ", ".join(facts)
