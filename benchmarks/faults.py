"""Requests from many clients while fake backends are killed, frozen, swapped and reconfigured.

python -m benchmarks.faults [--requests N] [--seed N] [--search]

With --search the model has an MTP head, and the clients pause, so the faults strike idle work too.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support.apis import arguments_in, said_in
from tests.support.fake_llama import answer
from tests.support.gateway import serve, user, wait_until
from tests.support.scenes import events_of, filler, scene, text_of
from tests.support.searches import headed_model

CLIENTS = 16
BETWEEN_PAUSES = 5  # requests of each client
APIS = ("chat", "chat", "completions", "messages", "messages", "responses", "responses")
# A long call, so that faults strike inside some.
CALL = '{"text":"%s"}' % ("x" * 200)
CALLING = 0.94  # the share of an agent's turns that end in a call
TOOL = {"name": "save", "parameters": {}}
TOOLS = {
    "chat": {"type": "function", "function": TOOL},
    "messages": {"name": "save", "input_schema": {}},
    "responses": {"type": "function", **TOOL},
}
FAULTS = ("kill", "kill", "freeze", "reload")
# No hand-off: it is chosen by its cost, and on a busy machine rightly never.
CRASH_LOOP = "has failed: crash loop"  # a pinned request then has nowhere to go
COVERED = ("kill", "freeze", "reload", "swap", "restart")
MOST_ROUNDS = 6


def set_up(folder, search):
    """Three profiles, of which two fit, so that pins force swaps."""
    speeds = ("--fake-speed", 200, "--fake-draft-speed", 300, "--fake-prefill-speed", 5000)
    setup = scene(folder, *speeds, "--fake-call", f"save:{CALL}", alone=True, stall_timeout=2)
    setup.config["memory"] = "5GiB"
    setup.model["profiles"]["ngram"] = {"args": "--spec-type ngram-simple", "memory": "2GiB"}
    if search:
        headed_model(folder)
        setup.config["idle_after"], setup.model["search"] = 0.02, True
    return setup


def cause_faults(gateway, setup, rng, done, tally):
    while not done.wait(rng.uniform(0.5, 2.5)):
        fault = rng.choice(FAULTS)
        if fault == "reload":
            length = f"--spec-ngram-simple-size-m {rng.randint(8, 64)}"
            setup.model["profiles"]["ngram"]["args"] = f"--spec-type ngram-simple {length}"
            gateway.reload(setup.config)
        else:
            with suppress(IndexError, ProcessLookupError):
                victim = rng.choice(psutil.Process(gateway.process.pid).children())
                os.kill(victim.pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        tally[fault] += 1


def ask(http, api, messages, **fields):
    if api == "completions":
        return http.post("/v1/completions", json={"prompt": messages[-1]["content"], **fields})
    if api == "responses":
        return http.post("/v1/responses", json={"input": messages, **fields})
    path = "/v1/messages" if api == "messages" else "/v1/chat/completions"
    return http.post(path, json={"messages": messages, "max_tokens": 500, **fields})


def read(api, reply, stream):
    """The reasoning and then the text, and how the reply ended: whole, error or cut."""
    if not stream:
        return " ".join(parts_of(api, reply.json())), "whole"
    events = events_of(reply)
    last = events[-1]
    if api in ("chat", "completions"):
        deltas = [
            choice.get("delta", {}) for event in events for choice in event.get("choices", ())
        ]
        thought = "".join(delta.get("reasoning_content", "") for delta in deltas)
        text, whole = text_of(reply), reply.text.endswith("data: [DONE]\n\n")
    elif whole := last["type"] in ("message_stop", "response.completed"):
        thought, text = said_in(reply.text)
    elif api == "messages":
        deltas = [event.get("delta", {}) for event in events]
        thought, text = ("".join(d.get(key, "") for d in deltas) for key in ("thinking", "text"))
    else:
        kinds = ("response.reasoning_text.delta", "response.output_text.delta")
        thought, text = ("".join(e["delta"] for e in events if e["type"] == k) for k in kinds)
        last = last.get("response", last)
    ending = "whole" if whole else "error" if last.get("error", {}).get("message") else "cut"
    return f"{thought} {text}", ending


def parts_of(api, body):
    if api == "messages":
        return [block.get("thinking") or block.get("text", "") for block in body["content"]]
    if api == "responses":
        return [part["text"] for item in body["output"] for part in item.get("content", ())]
    message = body["choices"][0].get("message", body["choices"][0])
    return [message.get(key, "") for key in ("reasoning_content", "content", "text")]


def judge(api, reply, stream, expected, *, calls):
    """What became of a request. Only the verdicts in upper case break a promise."""
    if reply.status_code != 200:
        message = reply.json()["error"]["message"]
        excused = reply.status_code == 503 and CRASH_LOOP in message
        return (
            "refused: its profiles were in a crash loop" if excused else f"FAILED UNSEEN: {message}"
        )
    try:
        text, ending = read(api, reply, stream)
    except (AssertionError, KeyError):
        return "NOT WELL FORMED"
    # A reply on /v1/responses repeats the request's tools, so there the name alone proves nothing.
    call = '"type":"function_call"' if api == "responses" else '"name":"save"'
    words, has_called = text.split(), call in reply.text
    if words != (expected if ending == "whole" or has_called else expected[: len(words)]):
        return "TEXT LOST OR REPEATED"
    if ending == "error" and CRASH_LOOP in str(events_of(reply)[-1]):
        return "ended by an error: its profiles were in a crash loop"
    if ending == "error":
        return f"NOT CONTINUED: {events_of(reply)[-1]}"
    if ending == "whole" and has_called != calls:
        return "TOOL CALL LOST"
    if ending == "whole" and stream and calls and arguments_in(reply.text) != CALL:
        return "ARGUMENTS LOST OR REPEATED"
    return "whole" if ending == "whole" else "CUT WITHOUT AN ERROR"


def converse(url, seed, requests, pause):
    rng, verdicts, messages, api = random.Random(seed), Counter(), [], "chat"
    with httpx.Client(base_url=url, timeout=180, trust_env=False, verify=False) as http:
        for number in range(requests):
            if not messages or rng.random() < 0.3:
                messages, api = (
                    user(filler(rng.randint(5, 1500), f"c{seed}n{number}")),
                    rng.choice(APIS),
                )
                messages.append({"role": "assistant", "content": "I see."})
            word, tokens, stream = f"r{seed}x{number}x", rng.randint(5, 80), rng.random() < 0.6
            is_chat = api != "completions"
            thoughts, calls = is_chat * rng.choice((0, 40)), is_chat and rng.random() < CALLING
            messages += user(f"[fake word={word} tokens={tokens} reasoning={thoughts}]")
            pin = rng.choice(("@draft", "@ngram", "@off")) if rng.random() < 0.05 else ""
            tools = {"tools": [TOOLS[api]]} if calls else {}
            expected = f"{answer(thoughts, 'r')} {answer(tokens, word)}".split()
            try:
                reply = ask(http, api, messages, model=f"m{pin}", stream=stream, **tools)
                verdicts[judge(api, reply, stream, expected, calls=calls)] += 1
            except httpx.HTTPError as error:
                verdicts[f"NO ENDING: {type(error).__name__}"] += 1
            messages.append({"role": "assistant", "content": answer(tokens, word)})
            if pause and (number + 1) % BETWEEN_PAUSES == 0:
                pause.wait()
    return verdicts


def leftovers(gateway, setup):
    """While it still runs, and all is quiet."""
    model, process = gateway.model(), psutil.Process(gateway.process.pid)
    backends = model["backends"].values()
    pids = {backend["pid"] for backend in backends}
    sockets = [c for c in process.net_connections() if c.status != psutil.CONN_LISTEN]
    return +Counter(
        processes=sum(launch.pid not in pids for launch in setup.alive()),
        leases=model["waiting"] + sum(backend["running"] for backend in backends),
        sockets=len(sockets) - 1,  # this check has one of its own
    )


def responses_to_faults(gateway):
    return {
        "swap": round(gateway.metric("switches_total", kind="swap")),
        "hand-off": round(gateway.metric("switches_total", kind="handoff")),
        "restart": round(gateway.metric("backend_restarts_total")),
    }


def run(folder, requests, seed, search=False):
    """Returns the requests' verdicts, what was done to the pool, and what was left over.

    Timing decides what a round of `requests` meets, so another follows while a kind is missing.
    """
    setup, faults, done = set_up(folder, search), Counter(), threading.Event()
    lengths = random.Random(seed)
    pause = search and threading.Barrier(CLIENTS, lambda: time.sleep(lengths.uniform(0.5, 8)), 600)
    with serve(folder, setup.config) as gateway, ThreadPoolExecutor(CLIENTS + 1) as threads:
        chaos = threads.submit(cause_faults, gateway, setup, random.Random(seed), done, faults)
        verdicts, each = Counter(), requests // CLIENTS
        try:
            for first in range(100 * seed, 100 * seed + MOST_ROUNDS * CLIENTS, CLIENTS):
                seeds = range(first, first + CLIENTS)
                clients = [threads.submit(converse, gateway.url, s, each, pause) for s in seeds]
                verdicts = sum((client.result() for client in clients), verdicts)
                if all((faults + Counter(responses_to_faults(gateway)))[kind] for kind in COVERED):
                    break
        finally:
            done.set()
        chaos.result()
        if search:
            faults["visit"] = gateway.output().count("search: measuring")
            faults["visit cut short"] = gateway.output().count("search: paused")
            gateway.reload(setup.config | {"idle_after": "never"})
        try:
            wait_until(lambda: not leftovers(gateway, setup), timeout=20)
            left = Counter()
        except AssertionError:
            left = leftovers(gateway, setup)
        faults.update(responses_to_faults(gateway))
    left += Counter(
        processes=len(setup.alive()), files=len(list(gateway.state_dir.glob("private-*")))
    )
    return verdicts, faults, left


def broken_promises(verdicts):
    return {verdict: count for verdict, count in verdicts.items() if verdict[0].isupper()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--search", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        verdicts, faults, left = run(Path(folder), options.requests, options.seed, options.search)
    print("Done to the pool:", ", ".join(f"{name} {count}" for name, count in faults.items()))
    for verdict, count in verdicts.most_common():
        print(f"{count:6}  {verdict}")
    print("Left over:", dict(left) or "nothing")
    sys.exit(bool(broken_promises(verdicts) or left))


if __name__ == "__main__":
    main()
