"""How long the policy takes for a request, and whether its memory stays bounded.

python -m benchmarks.decision [--requests N]

Traffic is simulated. Conversations are recognised from their messages, as the gateway does it.
Times are the thread's CPU time, so that a busy machine does not add to them.
"""

import argparse
import gc
import statistics
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable

from draftgate.bench.simulator.engine import serve
from draftgate.bench.simulator.load import load_scenario
from draftgate.bench.simulator.strategies import Policy
from draftgate.bench.simulator.workload import generate
from draftgate.policy.prompts.conversations import REMEMBERED, Conversations
from draftgate.policy.prompts.prompt import Message, Prompt

TARGET = 200e-6


def prompt_of(conversation: int, turn: int) -> Prompt:
    """Messages of about 100 tokens, made anew as a parser would, so that no hash is cached."""
    roles = ("user", "assistant")
    texts = (f"{conversation} {index} " + "some words " * 35 for index in range(2 * turn + 1))
    return Prompt("Be brief.", [Message(roles[i % 2], text) for i, text in enumerate(texts)])


class Timed(Policy):
    def __init__(self, *args) -> None:
        super().__init__(*args)
        self.conversations = Conversations()
        for number in range(REMEMBERED):
            self.conversations.record(self.conversations.recognise(prompt_of(-number, 1)), 300, 100)
        self.seconds = defaultdict(list)
        for name in ("decide", "begin", "observe", "is_worried"):
            setattr(self.router, name, self._timed(name, getattr(self.router, name)))
        self._recognise = self._timed("recognise", self.conversations.recognise)

    def _timed(self, name: str, call: Callable) -> Callable:
        def timed(*args):
            began = time.thread_time()
            result = call(*args)
            self.seconds[name].append(time.thread_time() - began)
            return result

        return timed

    def choose(self, request, machine, now):
        situation = request.situation
        match = self._recognise(prompt_of(situation.conversation, situation.turn))
        self.conversations.record(match, situation.context, request.answer)
        return super().choose(request, machine, now)


def time_decisions(name: str, requests: int) -> float:
    scenario = load_scenario(name).varied(requests=requests)
    workload = scenario.workloads["mixed"]
    traffic, policy = generate(scenario, workload, 0), Timed(scenario, 0)
    gc.freeze()  # the simulator's own objects are not the policy's to collect
    serve(scenario, workload, traffic, policy)
    seconds = policy.seconds
    pairs = zip(seconds["recognise"], seconds["decide"], strict=True)
    seconds["recognise + decide"] = [sum(pair) for pair in pairs]
    print(f"\n{len(scenario.profiles)} profiles, {len(policy.conversations):,} conversations")
    print(f"{'microseconds':20}{'median':>8}{'mean':>8}{'p99':>8}")
    for step in ("recognise", "decide", "recognise + decide", "begin", "is_worried", "observe"):
        times = seconds[step]
        p99 = statistics.quantiles(times, n=100)[-1]
        figures = statistics.median(times), statistics.fmean(times), p99
        print(f"{step:20}" + "".join(f"{figure * 1e6:8.0f}" for figure in figures))
    return statistics.fmean(seconds["recognise + decide"])


def measure_memory(requests: int) -> None:
    scenario = load_scenario("two-drafters").varied(requests=requests)
    workload = scenario.workloads["chats"]
    tracemalloc.start()
    policy = Policy(scenario, 0)
    print("\nmemory of one router")
    for batch in range(4):
        traffic = generate(scenario, workload, batch)
        for request in traffic:
            request.situation.conversation += batch * requests
        serve(scenario, workload, traffic, policy)
        del traffic
        gc.collect()
        held = tracemalloc.get_traced_memory()[0] / 1e6
        print(f"after {(batch + 1) * requests:7,} requests {held:6.2f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=6000)
    parser.add_argument("--no-memory", action="store_true", help="tracing memory takes minutes")
    args = parser.parse_args()
    means = [time_decisions(n, args.requests) for n in ("cliff", "two-drafters", "depth-of-draft")]
    if not args.no_memory:
        measure_memory(args.requests)
    raise SystemExit(max(means) > TARGET)


if __name__ == "__main__":
    main()
