"""Count a gateway's children from outside."""

import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil

from tests.support.scenes import is_alive


@contextmanager
def most_alive(pid):
    """`.most` is the largest number of children seen alive at once."""
    seen, done = SimpleNamespace(most=0), threading.Event()

    def watch():
        while not done.wait(0.01):
            with suppress(psutil.Error):
                children = psutil.Process(pid).children()
                seen.most = max(seen.most, sum(is_alive(child.pid) for child in children))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()
