"""What the fake has of its process. On virtual time, tests/support/virtual gives it another."""

import os
import signal
import sys
from contextvars import ContextVar


class OwnProcess:
    is_alive = True

    def __init__(self):
        self.pid, self.args, self.env = os.getpid(), sys.argv[1:], os.environ

    def print(self, text):
        print(text)

    def log(self, text):
        print(text, file=sys.stderr, flush=True)

    def set_signals(self, *, ignores_sigterm):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if ignores_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def abort(self, line):
        self.log(line)
        os._exit(134)


current = ContextVar("process")
