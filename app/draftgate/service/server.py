"""Run a gateway until it is told to stop."""

import asyncio
import gc
import logging
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from draftgate import clock
from draftgate.api.errors import shutting_down
from draftgate.api.gateway import Gateway
from draftgate.api.replay import Replayed
from draftgate.config.schema import Config
from draftgate.errors import DraftgateError
from draftgate.idle.worker import IdleWork
from draftgate.notices import log_notices
from draftgate.pool.backends.workspace import Workspace
from draftgate.pool.pool import Pool
from draftgate.pool.report import rule_warnings, verdict_of
from draftgate.service.console import gateway_logging
from draftgate.service.listener import HttpServer, allow_many_connections, listening, url_of
from draftgate.telemetry.metrics import Metrics
from draftgate.telemetry.requests import RequestLog

log = logging.getLogger(__name__)

OnReady = Callable[[str], Awaitable[None]]


def run_forever(work: Coroutine[Any, Any, None]) -> None:
    """On uvloop where there is one. On Windows the default loop is the one with subprocesses."""
    if sys.platform == "win32":
        asyncio.run(work)
    else:
        import uvloop

        uvloop.run(work)


async def serve(
    config: Config,
    *,
    on_ready: OnReady | None = None,
    report_requests: bool = True,
    reread: Callable[[], Config] | None = None,
    purpose: str = "serve",
) -> None:
    """Serve until SIGTERM or SIGINT. SIGHUP applies the config that `reread` gives.

    With no `reread`, nothing can mend a start at which every backend failed, so that raises.
    """
    with gateway_logging(config.state_dir):
        log_notices(config.notices)
        allow_many_connections()
        async with Workspace.open(config, purpose) as workspace:
            with listening(config.listen) as sockets:
                await workspace.publish(url_of(sockets[0]))
                metrics = Metrics()
                pool = Pool(workspace, metrics)
                await pool.start()
                idle = IdleWork(pool, Replayed.of_chat)
                gateway = Gateway(pool, idle, metrics, RequestLog(printed=report_requests))
                service = _Service(gateway, url_of(sockets[0]), on_ready, reread)
                http = HttpServer(gateway)
                gc.freeze()  # or every full collection would walk all that was imported
                serving = asyncio.create_task(http.serve(sockets))
                try:
                    await service.run()
                finally:
                    http.should_exit = True
                    await serving
                    await pool.save()
                    _log_verdicts(pool)
                    log.debug("The gateway has stopped.")


class _Service:
    def __init__(
        self,
        gateway: Gateway,
        url: str,
        on_ready: OnReady | None,
        reread: Callable[[], Config] | None,
    ) -> None:
        self._gateway = gateway
        self._url = url
        self._on_ready = on_ready
        self._reread = reread
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()
        self._reload = asyncio.Event()

    async def run(self) -> None:
        pool = asyncio.create_task(self._gateway.pool.run())
        idle = asyncio.create_task(self._gateway.idle.run())
        announcing = asyncio.create_task(self._announce())
        stopping = asyncio.create_task(self._stop.wait())
        tasks = {pool, idle, announcing, stopping, asyncio.create_task(self._reload_on_demand())}
        with self._signals():
            try:
                while not stopping.done():
                    done, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                    for task in done:
                        task.result()
                announcing.cancel()
                await self._drain()
            finally:
                self._gateway.draining = True
                for client in self._gateway.clients:
                    client.interrupt(shutting_down())
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _announce(self) -> None:
        pool = self._gateway.pool
        await pool.wait_for_first_loads()
        for model in pool.models.values():
            for warning in rule_warnings(pool, model):
                log.warning("%s", warning)
        if pool.can_serve:
            log.info("Serving at %s/v1. Status page: %s/draftgate/", self._url, self._url)
        elif self._reread is None:
            faults = [f"{b.label}: {b.error}" for b in pool.placement.backends if b.error]
            logs = pool.config.state_dir / "logs"
            raise DraftgateError("\n".join(["no profile could start.", *faults, f"See {logs}."]))
        else:
            log.error("No backend can serve yet. Listening at %s; SIGHUP tries again.", self._url)
        if self._on_ready:
            await self._on_ready(self._url)

    async def _drain(self) -> None:
        gateway = self._gateway
        gateway.draining = True
        gateway.idle.interrupt()
        if not gateway.pool.scheduler.is_open:
            return
        limit = gateway.pool.config.drain_timeout
        if gateway.clients:
            log.info("Stopping within %.0f s, once running requests have ended.", limit)
        deadline = clock.now() + limit
        while gateway.clients and clock.now() < deadline and not self._hurry.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _reload_on_demand(self) -> None:
        pool = self._gateway.pool
        while await self._reload.wait():
            self._reload.clear()
            old = pool.config
            try:
                new = await asyncio.to_thread(self._reread) if self._reread else old
                _refuse_what_needs_a_restart(old, new)
                await pool.reload(new)
            except DraftgateError as error:
                log.error("The config was not reloaded, and the old one goes on: %s", error)
                continue
            log_notices(new.notices)
            log.info("The config was reloaded.")

    @contextmanager
    def _signals(self) -> Iterator[None]:
        def stop() -> None:
            (self._hurry if self._stop.is_set() else self._stop).set()

        actions = {signal.SIGINT: stop, signal.SIGTERM: stop}
        if sys.platform == "win32":
            actions[signal.SIGBREAK] = stop
        else:
            # With no file to read again, a hang-up means what it does to llama-server.
            ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            actions[signal.SIGHUP] = self._reload.set if self._reread or ignored else stop
        if threading.current_thread() is not threading.main_thread():
            actions = {}
        loop = asyncio.get_running_loop()

        def handle(number: int, frame: object) -> None:
            loop.call_soon_threadsafe(actions[signal.Signals(number)])

        before = {number: signal.signal(number, handle) for number in actions}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _log_verdicts(pool: Pool) -> None:
    for model in pool.models.values():
        if model.audit.totals.busy or model.winner:
            log.info("%s: %s", model.name, verdict_of(pool, model).sentence())


def _refuse_what_needs_a_restart(old: Config, new: Config) -> None:
    # The checks of a new `listen` would not hold for the socket that is still open.
    for key in ("listen", "state_dir"):
        if getattr(old, key) != getattr(new, key):
            raise DraftgateError(f"{key} cannot change while the gateway runs. Restart it.")
