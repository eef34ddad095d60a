"""One stretch of idle work on one model: do the search's tasks, then leave the winner ready."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from draftgate import clock
from draftgate.engine.client.greedy import Greedy
from draftgate.engine.client.server import Server
from draftgate.engine.client.upstream import UpstreamError
from draftgate.errors import DraftgateError
from draftgate.idle import answer_check
from draftgate.idle.loading import DOES_NOT_LOAD, Degraded, Died, Loads, Unusable
from draftgate.idle.on_demand import TuneRun
from draftgate.idle.quiet import is_gpu_busy
from draftgate.policy.types import Observation
from draftgate.pool.backends.life import State
from draftgate.pool.models.model import Host, ServedModel
from draftgate.pool.models.searcher import Searcher, body_of
from draftgate.pool.pool import Pool
from draftgate.search import OFF, Candidate
from draftgate.search.jobs import AnswerCheck, Pass, Replay, Step, Task

log = logging.getLogger(__name__)

TIME_TO_EXIT = 0.2  # seconds; a server's last words say more than a broken connection


class _Postponed(Exception):
    """Nothing can be measured now. The message says why."""


class Session:
    def __init__(
        self, pool: Pool, model: ServedModel, searcher: Searcher, tune: TuneRun | None
    ) -> None:
        self._pool = pool
        self._model = model
        self._searcher = searcher
        self._planner = searcher.planner
        self._tune = tune
        self._loads = Loads(pool, model, may_unload_others=tune is not None)
        self._first_winner = self._planner.winner
        self._running = self._planner.winner  # the candidate that a fault would be blamed on

    async def run(self, next_task: Callable[[], Task | None]) -> None:
        self._pool.placement.holds_back = True
        self._searcher.obstacle = task = None
        try:
            while (task := next_task()) and task.step is not Step.RETURN:
                await self._attempt(task)
        except (_Postponed, Degraded) as obstacle:
            self._searcher.obstacle = str(obstacle).removesuffix(".")
            self._say(f"it waits, as {self._searcher.obstacle}")
        if self._model.is_in_idle_work or (task and task.step is Step.RETURN):
            await self._leave_the_winner_ready()

    def end(self) -> None:
        """Never waits, so that a request which has just arrived is routed on what follows."""
        self._searcher.measuring = None
        self._planner.end_spell()
        self._model.assign_hosts()
        self._pool.residency.wish_for(None)
        self._pool.placement.holds_back = False
        if self._model.is_in_idle_work:
            self._loads.make_way()

    async def _attempt(self, task: Task) -> None:
        searcher, model, is_announced = self._searcher, self._model, False
        searcher.measuring = self._running = task.candidate
        try:
            for job in self._planner.run(task, model.audit):
                await self._make_sure_of_quiet()
                if not is_announced:
                    self._say(f"{task.step} {searcher.name_of(task.candidate)}")
                is_announced = True
                await (self._pass(job) if isinstance(job, Pass) else self._check(job))
            searcher.has_run_well(task.candidate)
        except Died as death:
            self._planner.end_spell()
            if searcher.has_died_too_often(self._running):
                self._drop(f"it keeps failing: {death}", is_broken=True)
        except (Unusable, DraftgateError) as fault:
            self._planner.end_spell()
            reason = str(fault).removesuffix(".")
            self._drop(reason, is_broken=reason.startswith(DOES_NOT_LOAD))
        if task.step is Step.CHECK and (found := self._planner.dropped.get(task.candidate)):
            self._say(f"{searcher.name_of(task.candidate)} is dropped, as {found.reason}")
        searcher.measuring, model.unsaved = None, True
        model.assign_hosts()

    async def _load(self, candidate: Candidate, *, new_process: bool = False) -> Host:
        self._running = candidate
        name = self._searcher.name_of(candidate)
        return await self._loads.for_replays(name, new_process=new_process)

    async def _pass(self, job: Pass) -> None:
        host = await self._load(job.candidate, new_process=job.new_process)
        server = _server_of(host)
        for group in job.groups:
            self._make_sure_of_time()
            try:
                await self._replay_side_by_side(host, group)
            except UpstreamError as error:
                death = await self._death_of(host, server, error)
                if job.candidate == self._planner.command:  # then the requests are to blame
                    for replay in group:
                        self._planner.live.forget(replay.request)
                        self._model.audit.forget(replay.request)
                raise death from None
            host.backend.note_progress(clock.now())
            for replay in group:
                self._learn_from(job.candidate, replay)
            if any(replay.seen and not replay.seen.generated for replay in group):
                self._pool.residency.dismiss(host.backend)  # or it would read on
                return

    async def _replay_side_by_side(self, host: Host, group: list[Replay]) -> None:
        """A replay that ends early starts again, so that the others meet the same load."""
        server, unfinished = _server_of(host), {id(replay) for replay in group}

        async def send(replay: Replay) -> Observation | None:
            limit = replay.prefill_limit or self._pool.workspace.config.prefill_timeout
            limited = replace(replay, prefill_limit=limit)
            return await body_of(replay.request).send(server, host.fields, limited)

        async def stream(replay: Replay) -> None:
            again = replay.seen = await send(replay)
            unfinished.discard(id(replay))
            while unfinished and again and again.generated:
                again = await send(replace(replay, cold=False))
            for other in streams if not unfinished else ():
                other.cancel()

        streams = [asyncio.create_task(stream(replay)) for replay in group]
        try:
            await asyncio.wait(streams, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for each in streams:
                each.cancel()
        for fault in [each.exception() for each in streams if each.done() and not each.cancelled()]:
            if fault:
                raise fault

    def _learn_from(self, candidate: Candidate, replay: Replay) -> None:
        if (seen := replay.seen) and seen.generated:
            context, streams = seen.prompt_tokens + seen.cached_tokens, replay.request.streams
            situation = replace(replay.request.situation, context=context)
            name = self._searcher.name_of(candidate)
            self._model.router.seed(name, situation, replace(seen, concurrency=streams))
            if self._tune:
                self._tune.replays.append((name, situation, seen))

    async def _check(self, job: AnswerCheck) -> None:
        timeout, written = self._pool.workspace.config.prefill_timeout, []
        host = await self._load(job.candidate)
        server = _server_of(host)
        try:
            for request in job.requests:
                on, tools = Greedy(_server_of(host), host.fields, timeout), request.situation.tools
                found = await answer_check.write(
                    on, body_of(request), request.answer, has_tools=tools
                )
                written += [found] if found else []
            if written:
                host = await self._load(OFF if self._planner.has_off else self._planner.command)
                off = Greedy(server := _server_of(host), host.fields, timeout)
                job.faults = await answer_check.faults_of(written, off)
        except UpstreamError as error:
            if error.status is None:  # any other is a refusal, and leaves the question open
                raise await self._death_of(host, server, error) from None

    async def _death_of(self, host: Host, server: Server, error: UpstreamError) -> Died:
        """Raises Degraded where an RPC server is the cause."""
        await asyncio.sleep(TIME_TO_EXIT)
        if host.backend.degraded or (server.child and server.child.log.lost_a_peer):
            raise Degraded(host.backend.degraded or "an RPC server has gone")
        self._pool.residency.dismiss(host.backend)
        return Died(host.backend.error or str(error))

    async def _leave_the_winner_ready(self) -> None:
        model, searcher = self._model, self._searcher
        await self._pool.profiles.list_derived(model)
        self._running = winner = self._planner.winner
        try:
            host = await self._loads.bring_up(searcher.name_of(winner))
            await self._pool.warmer.warm(model, host.backend, host.fields)
        except Degraded as obstacle:
            searcher.obstacle = str(obstacle)
            return
        except (Unusable, Died, UpstreamError) as fault:
            self._drop(str(fault).removesuffix("."), is_broken=False)
            return
        model.note_start()
        found, name = searcher.speed_up(winner), searcher.name_of(winner)
        if winner == self._first_winner:
            self._say(f"{name} stays")
        elif found and winner != self._planner.command:
            self._say(f"{name} serves from now on, at {found[0]:.2f}× the speed of the command")
        else:
            self._say(f"{name} serves again")

    def _drop(self, reason: str, *, is_broken: bool) -> None:
        self._searcher.drop(self._running, reason, clock.now(), is_broken=is_broken)
        self._say(f"{self._searcher.name_of(self._running)} is dropped, as {reason}")

    async def _make_sure_of_quiet(self) -> None:
        gpus = self._pool.workspace.devices.visible(self._searcher.catalogue.launch.env)
        if self._tune is None and await is_gpu_busy(gpus):
            raise _Postponed("the GPU is busy")
        self._make_sure_of_time()

    def _make_sure_of_time(self) -> None:
        if self._tune and clock.now() > self._tune.deadline:
            raise _Postponed("the time for tune is up")

    def _say(self, line: str) -> None:
        log.info("%s: search: %s.", self._model.name, line)
        if self._tune:
            self._tune.say(f"{self._model.name}: {line}")


def _server_of(host: Host) -> Server:
    if host.backend.state is not State.READY or host.backend.server is None:
        cause = host.backend.degraded
        raise Degraded(cause) if cause else Died(host.backend.error or "it has stopped")
    return host.backend.server
