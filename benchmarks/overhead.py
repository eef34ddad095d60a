"""What a proxy adds on an instant backend: direct, nginx, draftgate and LiteLLM, side by side.

python -m benchmarks.overhead [--litellm PATH] [--rounds N]

nginx is used if it is on PATH. Install LiteLLM apart: `pip install "litellm[proxy]"` in a
virtual environment of its own, and give the path of its `litellm` command.
"""

import argparse
import asyncio
import http.client
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

from benchmarks.instant_backend import PACED_ANSWER, gateway_config, instant_backend
from tests.support.gateway import serve, user, wait_until
from tests.support.real import free_port

STREAMS = 64
BATCH = 20
HEADERS = {"content-type": "application/json", "authorization": "Bearer sk-benchmark"}
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{ access_log off; client_max_body_size 64m; client_body_buffer_size 8m;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .;
  upstream backend {{ server {backend}; keepalive 64; }}
  server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://backend;
    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off; }} }} }}
"""


@dataclass
class Target:
    name: str
    port: int
    pid: int | None
    samples: dict = field(default_factory=dict)

    def median(self, measure):
        return statistics.median(self.samples[measure])

    def cpu_seconds(self):
        process = psutil.Process(self.pid)
        return sum(sum(p.cpu_times()[:2]) for p in [process, *process.children(recursive=True)])


def agent_prompt(size):
    """A coding agent's request: tools, a system prompt, and a history of calls and results."""
    rng = random.Random(size)

    def code(length):
        lines = (
            f'    total_{rng.randrange(999)} = load("item", {n})\n' for n in range(length // 36)
        )
        return "".join(lines)

    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    described = [
        {"name": f"tool_{n}", "description": code(500), "parameters": schema} for n in range(16)
    ]
    messages = [{"role": "system", "content": code(8000)}, *user("Fix the failing test.")]
    for turn in range((size - 20_000) // 4400):
        function = {"name": "tool_1", "arguments": json.dumps({"path": f"src/{turn}.py"})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "Reading it.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": code(4000)})
    return {"messages": messages, "tools": [{"type": "function", "function": f} for f in described]}


def time_one(connection, body):
    """Seconds to the first token, and to the end."""
    began = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body, HEADERS)
    reply, seen = connection.getresponse(), b""
    while b"word" not in seen and (part := reply.read1()):
        seen += part
    first = time.perf_counter()
    reply.read()
    ended = time.perf_counter()
    assert reply.status == 200 and b"word" in seen, seen[:500]
    return first - began, ended - began


def measure_latency(target, name, body, count):
    connection = http.client.HTTPConnection("127.0.0.1", target.port)
    for _ in range(2):
        time_one(connection, body)
    for _ in range(count):
        time.sleep(0.001)  # what a proxy does after its reply is not part of the next one's wait
        first, whole = time_one(connection, body)
        target.samples.setdefault(name, []).append(1000 * (first if name == "first" else whole))
    connection.close()


async def run_streams(port):
    async def one(session, number):
        await asyncio.sleep(number * 0.0003)
        body = {"model": "m", "stream": True, "messages": user(f"paced {number}")}
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        async with session.post(url, json=body, headers=HEADERS) as reply:
            text = await reply.read()
            assert text.count(b" word") == PACED_ANSWER, (reply.headers, text[-500:])

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(one(session, number) for number in range(STREAMS)))


def measure_chunks(target):
    before = target.cpu_seconds()
    asyncio.run(run_streams(target.port))
    spent = 1e6 * (target.cpu_seconds() - before) / (STREAMS * PACED_ANSWER)
    target.samples.setdefault("chunk", []).append(spent)


@contextmanager
def proxy(name, command, port, folder, env=None):
    def answers():
        assert process.poll() is None, (folder / f"{name}.log").read_text()
        try:
            time_one(http.client.HTTPConnection("127.0.0.1", port), request(messages=user("Hi")))
        except OSError:
            return False
        return True

    with (folder / f"{name}.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=env)
    try:
        wait_until(answers, 300)
        yield Target(name, port, process.pid)
    finally:
        process.terminate()
        process.wait()


def nginx(folder, backend):
    port = free_port()
    (folder / "nginx.conf").write_text(
        NGINX.format(backend=backend.removeprefix("http://"), port=port)
    )
    return proxy("nginx", ["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"], port, folder)


def litellm(command, folder, backend):
    port = free_port()
    route = {"model": "openai/m", "api_base": f"{backend}/v1", "api_key": "none"}
    settings = {"model_list": [{"model_name": "m", "litellm_params": route}]}
    (folder / "litellm.yaml").write_text(json.dumps(settings))
    env = {**os.environ, "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR"}
    env["LITELLM_MASTER_KEY"] = "sk-benchmark"
    arguments = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    return proxy("LiteLLM", [command, *arguments], port, folder, env)


def request(**fields):
    return json.dumps({"model": "m", **fields}).encode()


def report(targets):
    direct, *proxies = targets
    columns = {"small": "small", "first": "first token", "400k": "400 KB", "4m": "4 MB"}
    print(
        "| | " + " | ".join(f"{title}, ms" for title in columns.values()) + " | µs of CPU a chunk |"
    )
    print("|---" * 6 + "|")
    print("| direct | " + " | ".join(f"{direct.median(m):.2f}" for m in columns) + " | |")
    costs = {}
    for target in proxies:
        cost = costs[target.name] = {m: target.median(m) - direct.median(m) for m in columns}
        cells = [f"{cost[m]:+.2f}" for m in columns]
        cost["chunk"] = target.median("chunk")
        print(f"| {target.name} | {' | '.join(cells)} | {cost['chunk']:.0f} |")
    ours, theirs = costs["draftgate"], costs.get("LiteLLM")
    if theirs:
        print(
            "| LiteLLM ÷ draftgate | "
            + " | ".join(f"{theirs[m] / ours[m]:.1f}" for m in ours)
            + " |"
        )
    print(f"\nTen times the prompt costs draftgate {ours['4m'] / ours['400k']:.1f} times the time.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", type=Path, help="the litellm command")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    bodies = {
        "small": (request(messages=user("Say a few words.")), BATCH),
        "first": (request(stream=True, messages=user("Say a few words.")), BATCH),
        "400k": (request(**agent_prompt(400_000)), BATCH // 2),
        "4m": (request(**agent_prompt(4_000_000)), 2),
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(instant_backend())
        config = gateway_config(backend.url) | {"api_keys": ["sk-benchmark"]}
        gateway = stack.enter_context(serve(folder, config))
        targets = [Target("direct", int(backend.url.rpartition(":")[2]), None)]
        if shutil.which("nginx"):
            targets.append(stack.enter_context(nginx(folder, backend.url)))
        targets.append(
            Target("draftgate", int(gateway.url.rpartition(":")[2]), gateway.process.pid)
        )
        if options.litellm:
            targets.append(
                stack.enter_context(litellm(options.litellm.absolute(), folder, backend.url))
            )
        for number in range(options.rounds):
            for target in random.Random(number).sample(targets, len(targets)):
                for name, (body, count) in bodies.items():
                    measure_latency(target, name, body, count)
                if target.pid and number % 7 == 0:
                    measure_chunks(target)
    report(targets)


if __name__ == "__main__":
    main()
