"""The gateway's own memory over many requests, on an instant backend.

python -m benchmarks.soak [--requests N]
"""

import argparse
import asyncio
import itertools
import random
import tempfile
from pathlib import Path

import aiohttp
import psutil

from benchmarks.instant_backend import gateway_config, instant_backend
from tests.support.gateway import serve, user

CLIENTS = 16
SAMPLES = 10


def conversations(rng):
    """Endless new conversations of a few turns, with now and then a request that is refused."""
    for number in itertools.count():
        messages = user(f"Question {number}. " + "text " * int(rng.lognormvariate(4.5, 1.5)))
        for _ in range(rng.randint(1, 4)):
            yield {"messages": messages, "stream": rng.random() < 0.5}, 200
            messages = [*messages, {"role": "assistant", "content": " word" * 8}, *user("Go on.")]
        if number % 50 == 0:
            yield {"model": f"m@unknown-{number}", "messages": messages}, 404


async def send(url, work):
    async def client(session):
        for body, status in work:
            async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
                await reply.read()
                assert reply.status == status

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    step = parser.parse_args().requests // SAMPLES
    work = conversations(random.Random(1))
    with (
        tempfile.TemporaryDirectory() as folder,
        instant_backend() as backend,
        serve(Path(folder), gateway_config(backend.url)) as gateway,
    ):
        process = psutil.Process(gateway.process.pid)
        print("| requests | resident MB | open files |\n|---|---|---|")
        for sample in range(SAMPLES + 1):
            asyncio.run(send(gateway.url, itertools.islice(work, step if sample else 0)))
            assert gateway.metric("requests_total") == sample * step
            gateway.status()
            memory = process.memory_info().rss / 1e6
            print(f"| {sample * step:,} | {memory:.1f} | {process.num_fds()} |", flush=True)


if __name__ == "__main__":
    main()
