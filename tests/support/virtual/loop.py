"""An event loop whose clock jumps ahead when every task waits, and ways for a test to wait on it.

The loop runs only while the test waits for something, so between two steps of a test nothing moves.
"""

import asyncio
import selectors
import threading
import time
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from queue import SimpleQueue

from draftgate import clock

STEP = 1e-5  # seconds that a turn of the loop takes, so that a task which spins sees time pass
READING = 1e-8  # seconds that a look at the clock takes, so that no two give the same time

_loop = ContextVar("loop", default=None)
_thread = threading.local()


class VirtualClock:
    def __init__(self):
        self.seconds = 10_000.0
        self._epoch = time.time() - self.seconds

    def monotonic(self):
        self.seconds += READING
        return self.seconds

    def time(self):
        return self._epoch + self.seconds


class _Jumping(selectors.SelectSelector):
    def __init__(self, virtual):
        super().__init__()
        self._clock = virtual

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and none for the clock"
        self._clock.seconds += max(timeout, STEP)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = VirtualClock()
        super().__init__(_Jumping(self.clock))

    def time(self):
        return self.clock.seconds

    def run_in_executor(self, executor, function, *args):
        """On this thread, or the clock would run on for as long as the machine takes over it."""
        future = self.create_future()

        def work():
            try:
                settle, outcome = future.set_result, function(*args)
            except Exception as error:
                settle, outcome = future.set_exception, error
            if not future.cancelled():
                settle(outcome)

        self.call_soon(work)
        return future


@contextmanager
def in_use(loop):
    """Inside the block, draftgate and this module's functions take their time from `loop`."""
    loop_token, clock_token = _loop.set(loop), clock.given.set(loop.clock)
    try:
        yield
    finally:
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        if tasks:
            loop.run_until_complete(asyncio.wait(tasks, timeout=60))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
        clock.given.reset(clock_token)
        _loop.reset(loop_token)


def current_loop():
    """None on real time."""
    return _loop.get()


def wait_for(awaitable):
    """Let virtual time pass until it is done, and return its result."""
    if worker := getattr(_thread, "worker", None):
        return worker.wait_for(awaitable)
    return current_loop().run_until_complete(awaitable)


def sleep(seconds):
    """On virtual time where that is in use, and otherwise for real."""
    if current_loop():
        wait_for(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)


class Threads(Executor):
    """In place of a ThreadPoolExecutor. Its threads take turns with the loop, one at a time."""

    def __init__(self, count):
        self._free = asyncio.Semaphore(count)
        self._tasks = []

    def submit(self, function, /, *args, **kwargs):
        async def work():
            async with self._free:
                return await _Worker().run(lambda: function(*args, **kwargs))

        self._tasks.append(current_loop().create_task(work()))
        return _Future(self._tasks[-1])

    def shutdown(self, wait=True, *, cancel_futures=False):
        if self._tasks:
            wait_for(asyncio.wait(self._tasks))


class _Future:
    def __init__(self, task):
        self._task = task
        self.done, self.cancel = task.done, task.cancel

    def result(self, timeout=None):
        return wait_for(asyncio.wait_for(asyncio.shield(self._task), timeout))


class _Worker:
    """A thread that holds the loop up while it works, and has it do its waiting."""

    def __init__(self):
        self._asked, self._answered = SimpleQueue(), SimpleQueue()

    async def run(self, function):
        outcome = asyncio.Future()

        def work():
            _thread.worker = self
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)
            self._asked.put(None)

        threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
        while (awaitable := self._asked.get()) is not None:
            await asyncio.wait([waiting := asyncio.ensure_future(awaitable)])
            self._answered.put(waiting)
        return outcome.result()

    def wait_for(self, awaitable):
        self._asked.put(awaitable)
        return self._answered.get().result()
