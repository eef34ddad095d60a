"""`draftgate run` beside its own command on a bare server, and beside other configs.

python -m benchmarks.real_search [--rounds N] [--pause S] [--interrupt S] [--beside ARGS] [-- ARGS]

ARGS are llama-server's. Without them, the command is the demo's, whose drafter collapses.
TEST_LLAMA_SERVER names another binary than conda-forge's.

The gateway has room for one process. Each round of mixed traffic runs on each server, a
conversation at a time in a shuffled order. While the others run, the gateway's idle work is held
off, as it would take their CPU. Then comes a pause, which ends once the gateway has nothing to do.
"""

import argparse
import random
import shlex
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from benchmarks.real_routing import converse, print_noise, profiles, workload
from draftgate.engine.args.llama_args import LlamaArgs
from tests.support import gateway as gateways
from tests.support import real

SETTINGS = {"DRAFTGATE_IDLE_AFTER": "1", "DRAFTGATE_MEMORY": "1MiB"}
GATEWAY, COMMAND, OFF = "draftgate", "command", "off"
LAST_AUDIT = 150  # seconds of `tune` at the end, which begins with what is pending
TWIN = "twin"  # a second server with speculation off, which shows the run's noise


def pause(gateway, longest):
    deadline = time.monotonic() + longest
    while (left := deadline - time.monotonic()) > 0:
        attempt = gateway.model()["search"]["next_attempt"]
        is_stuck = not attempt or attempt["seconds"] > left or "more of your" in attempt["why"]
        if is_stuck:
            break
        time.sleep(1)


def tune(gateway, seconds):
    """It has no budget, so it can be interrupted again and again."""
    gateway.http.post("/draftgate/search", json={"budget": seconds}, timeout=None)


def compare(folder, typed, options):
    common = LlamaArgs(typed).non_speculative().tokens
    bare = {COMMAND: typed, OFF: common, TWIN: common}
    bare |= {args: [*common, *shlex.split(args)] for args in options.beside}
    rng, total, turn_times = random.Random(1), Counter(), defaultdict(list)
    turn_to_measure = FileLock(folder / "draftgate" / "measuring.lock")
    turn_to_measure.acquire()
    with ExitStack() as stack, ThreadPoolExecutor(1) as background:
        env = SETTINGS | {"XDG_STATE_HOME": str(folder)}
        gateway = stack.enter_context(gateways.run(folder, real.llama_server(), *typed, env=env))
        urls = {GATEWAY: gateway.url}
        for name, args in bare.items():
            urls[name] = stack.enter_context(real.direct_server(*args)).url
            converse(urls[name], [("Hi", 8)])  # the gateway's servers have been probed
        print(f"| round | {' | '.join(f'{name}, s' for name in urls)} | served by |")
        print("|---" * (len(urls) + 2) + "|")
        for number in range(1, options.rounds + 1):
            seconds, served = Counter(), Counter()
            for turns in workload(rng):
                # The gateway goes first after a pause, since its request is what ends idle work.
                for name in rng.sample(list(urls), len(urls)) if seconds else urls:
                    taken, replies = converse(urls[name], turns)
                    turn_times[name] += taken
                    seconds[name] += sum(taken)
                    served.update(
                        filter(None, (r.headers.get("x-draftgate-profile") for r in replies))
                    )
                    if not turn_to_measure.is_locked:
                        turn_to_measure.acquire()
            total += seconds
            cells = " | ".join(f"{seconds[name]:.1f}" for name in urls)
            used = ", ".join(f"`{name}` {count}" for name, count in served.items())
            print(f"| {number} | {cells} | {used} |", flush=True)
            if number == options.rounds:
                tune(gateway, LAST_AUDIT)
            elif options.interrupt:
                background.submit(tune, gateway, options.interrupt + 1)
                time.sleep(options.interrupt)
            else:
                turn_to_measure.release()
                pause(gateway, options.pause)
        search, gain = (gateway.model()[key] for key in ("search", "gain"))
        interruptions = gateway.output().count("search: paused")
    print(f"| all | {' | '.join(f'{total[name]:.1f}' for name in urls)} | |\n")
    for label, taken in (("All rounds", total), ("The last round", seconds)):
        ratios = (f"{taken[name] / taken[GATEWAY]:.2f}× {name}" for name in bare)
        print(f"{label}: {', '.join(ratios)}")
    print_noise(turn_times[OFF], turn_times[TWIN])
    print(f"The verdict, after {interruptions} interruptions: {gain}")
    print("The winner:", search["winner"])
    for found in search["measured"]:
        print(f"  {found['profile']}: {found['ratio']}× ({found['low']} to {found['high']})")
    for found in search["dropped"]:
        print(f"  {found['profile']} was dropped, as {found['reason']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("args", nargs="*", metavar="ARGS")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--pause", type=float, default=600, help="the longest, in seconds")
    parser.add_argument("--interrupt", type=float, help="come back after so many seconds of search")
    parser.add_argument("--beside", action="append", default=[], help="speculative flags")
    options = parser.parse_args()
    typed = options.args or [
        *("-m", str(real.model("360m-f32")), "-c", "4096", "-np", "1", "-t", "1"),
        *profiles()["draft"],
    ]
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), typed, options)


if __name__ == "__main__":
    main()
