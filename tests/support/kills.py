"""Kill a real server in the middle of an answer, however fast it writes."""

import os
import signal

from draftgate.pool.backends.life import CRASH_LOOP
from tests.support.gateway import wait_until

# At 16 bits, text that is read rounds unlike text that was written, enough to tip a near tie.
FULL_PRECISION = "-fa off -ctk f32 -ctv f32"


def killed_midway(gateway, read):
    """Returns `read(kill)`, which streams an answer and calls `kill(profile)` on the way.

    On a busy machine the whole answer may be out before the signal is, and it is asked for again.
    """
    killed = set()

    def ready_pids():
        profiles = gateway.profiles()
        is_back = (p["state"] == "ready" and p["pid"] not in killed for p in profiles.values())
        return all(is_back) and {name: profile["pid"] for name, profile in profiles.items()}

    def kill(profile):
        os.kill(pids[profile], signal.SIGKILL)
        killed.add(pids[profile])

    for _ in range(CRASH_LOOP - 1):
        pids = wait_until(ready_pids, 120, gateway.output)
        answer = read(kill)
        if (attempts := gateway.requests()[0]["attempts"])[1:]:
            break
    assert [attempt["cause"] for attempt in attempts] == ["route", "failover"]
    assert attempts[0]["generated_tokens"] > 0
    return answer
