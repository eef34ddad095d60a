"""`draftgate run` on a command whose drafter collapses, beside that command and speculation off.

python -m benchmarks.real_search [--rounds N] [--threads N] [--pause SECONDS]

The gateway has room for one process. Each round of mixed traffic runs on each, a conversation
at a time in a shuffled order. While the others run, the gateway's idle work is held off, as it
would take their CPU. Then comes a pause, which ends early once the gateway has nothing to do.
"""

import argparse
import random
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock

from benchmarks.real_routing import converse, print_noise, profiles, workload
from tests.support import gateway as gateways
from tests.support import real

IDLE_AFTER = 1.0
QUIET_FOR = 20  # seconds with no idle work, after which a pause has nothing more to show
TARGETS = ("draftgate", "command", "off")
TWIN = "twin"  # a second server with speculation off, which shows the run's noise


def pause(gateway, longest):
    began = worked = time.monotonic()
    while (now := time.monotonic()) < min(began + longest, worked + QUIET_FOR):
        if gateway.model()["search"]["measuring"]:
            worked = now
        time.sleep(1)
    return now - began


def compare(folder, common, rounds, longest_pause):
    typed, rng, total = [*common, *profiles()["draft"]], random.Random(1), Counter()
    settings = {"IDLE_AFTER": IDLE_AFTER, "MEMORY": "1MiB"}
    env = {f"DRAFTGATE_{key}": str(value) for key, value in settings.items()}
    turn_times = defaultdict(list)
    turn_to_measure = FileLock(folder / "draftgate" / "measuring.lock")
    turn_to_measure.acquire()
    with ExitStack() as stack:
        env["XDG_STATE_HOME"] = str(folder)
        gateway = stack.enter_context(gateways.run(folder, real.llama_server(), *typed, env=env))
        urls = {"draftgate": gateway.url}
        for name, args in (("command", typed), ("off", common), (TWIN, common)):
            urls[name] = stack.enter_context(real.direct_server(*args)).url
            converse(urls[name], [("Hi", 8)])  # the gateway's servers have been probed
        print("| round | draftgate, s | command, s | off, s | served by | pause after it, s |")
        print("|---" * 6 + "|")
        for number in range(1, rounds + 1):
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
            turn_to_measure.release()
            paused = pause(gateway, longest_pause) if number < rounds else 0
            cells = " | ".join(f"{seconds[name]:.1f}" for name in TARGETS)
            profiles_used = ", ".join(f"`{name}` {count}" for name, count in served.items())
            print(f"| {number} | {cells} | {profiles_used} | {paused:.0f} |", flush=True)
        search, gain = (gateway.model()[key] for key in ("search", "gain"))
    print(f"| all | {' | '.join(f'{total[name]:.1f}' for name in TARGETS)} | | |\n")
    for label, taken in (("All rounds", total), ("The last round", seconds)):
        ratios = (f"{taken[name] / taken['draftgate']:.2f}× {name}" for name in TARGETS[1:])
        print(f"{label}: {', '.join(ratios)}")
    print(f"It claims {gain['ratio']}× command, {gain['ratio_to_off']}× off: {gain['verdict']}")
    print_noise(turn_times["off"], turn_times[TWIN])
    print("The search's winner:", search["winner"])
    for found in search["measured"]:
        print(f"  {found['profile']}: {found['ratio']}× command, {found['ratio_to_off']}× off")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--threads", default="1")
    parser.add_argument("--pause", type=float, default=600, help="the longest, in seconds")
    options = parser.parse_args()
    common = ["-m", str(real.model("360m-f32")), "-c", "4096", "-np", "1", "-t", options.threads]
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), common, options.rounds, options.pause)


if __name__ == "__main__":
    main()
