"""The ways in which a gateway's backend loses its caches, and what a turn then reads."""

import os
import signal

from draftgate.engine.client.timings import timings_at_the_end
from tests.support.gateway import wait_until
from tests.support.searches import wait_for_the_end

BROUGHT_BACK = "brought back the caches"
# With these written and none derived, a search takes a few loads.
OFF_AND_HEAD = {"off": {}, "mtp": {"args": "--spec-type draft-mtp"}}


def stops(gateway, config, timeout=90):
    """For a model `m` with `idle_after: never` and room for one process."""

    def search():
        gateway.reload(config | {"idle_after": 0.05})
        wait_for_the_end(gateway, timeout)
        gateway.reload(config)

    def tune():
        order = {"fresh": True}
        gateway.http.post("/draftgate/search", json=order, timeout=timeout).raise_for_status()

    def crash():
        kill(gateway)

    def reload():
        config["models"]["m"]["args"] += ["--seed", "7"]
        gateway.reload(config)

    return search, tune, crash, reload


def share_read(reply):
    seen = timings_at_the_end(reply.raise_for_status().content)
    return seen.prompt_tokens / (seen.prompt_tokens + seen.cached_tokens)


def after_warming(gateway, stop, timeout=30):
    before = gateway.output().count(BROUGHT_BACK)
    stop()
    wait_until(lambda: gateway.output().count(BROUGHT_BACK) > before, timeout, gateway.output)


def kill(gateway):
    [pid] = {profile["pid"] for profile in gateway.profiles().values()} - {None}
    os.kill(pid, signal.SIGKILL)


def slot_files(gateway):
    return list(gateway.state_dir.glob("private-*/slots/*"))
