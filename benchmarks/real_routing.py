"""A mixed multi-turn workload on real llama-server: through the gateway, and on each fixed profile.

python -m benchmarks.real_routing [--rounds N] [--threads N] [--only routing|rescue]

Each conversation runs on every target in turn, in a shuffled order, so that all see the same
machine. From the second round on, the best fixed profile runs on two servers, and the difference
between the two is the run's noise.
"""

import argparse
import math
import random
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import anthropic
import httpx
import openai

from tests.support import real
from tests.support.gateway import serve, user

NOUNS = ["order", "ticket", "sensor", "parcel", "lesson", "recipe", "invoice", "signal", "route"]
FIELDS = ["weight", "price", "score", "length", "level", "volume", "height", "delay"]
HEROES = ["fox", "sailor", "clockmaker", "heron", "baker", "astronomer", "miller", "pilot"]
PLACES = ["harbour", "desert", "library", "glacier", "market", "island", "orchard", "mine"]
BODIES = (
    "    total = 0\n    for {a} in {a}s:\n        if {a}.{f} > limit:\n"
    "            total += {a}.{f} * {a}.count\n    if total > {n}:\n        total = total - {n}\n"
    "    return round(total, 2)\n",
    "    groups = {{}}\n    for {a} in {a}s:\n        key = {a}.{f} // {n}\n"
    "        if key < limit:\n            groups.setdefault(key, []).append({a})\n"
    "    return sorted(groups.items())\n",
)
EDIT_TOKENS, PROSE_TOKENS, RESCUE_TOKENS = 90, 48, 150
GATEWAY, TWIN = "draftgate", "twin"


def profiles():
    drafter = ["-md", str(real.model("135m-q8")), "--spec-type", "draft-simple"]
    ngram = "--spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 48"
    return {
        "draft": [*drafter, "--spec-draft-n-max", "16", "--spec-draft-p-min", "0"],
        "ngram": ngram.split(),
        "off": [],
    }


def edit(rng):
    noun, field = rng.choice(NOUNS), rng.choice(FIELDS)
    body = rng.choice(BODIES).format(a=noun, f=field, n=rng.randint(10, 99))
    ask = "Repeat this code with the function renamed to {}. Reply with the code only."
    code = f"```python\ndef {noun}_{field}({noun}s, limit):\n{body}```"
    return f"{ask.format(f'sum_{field}')}\n\n{code}", EDIT_TOKENS


def story(rng):
    return f"Tell a story about a {rng.choice(HEROES)} in a {rng.choice(PLACES)}.", PROSE_TOKENS


def workload(rng):
    """One round: each conversation is its user's turns, each with a limit on the answer."""
    again = (f"Repeat the code with limit renamed to {rng.choice(FIELDS)}_cap.", EDIT_TOKENS)
    conversations = [
        [edit(rng), again],
        [story(rng), ("What happened the next day?", PROSE_TOKENS)],
        [edit(rng), ("Why might a person want this? Answer in plain words.", PROSE_TOKENS)],
        [story(rng), edit(rng)],
    ]
    return rng.sample(conversations, len(conversations))


def converse(url, turns):
    """The seconds of each turn, and the replies."""
    messages, seconds, replies = [], [], []
    with httpx.Client(timeout=600, trust_env=False, verify=False) as http:
        for text, limit in turns:
            messages += user(text)
            body = {"messages": messages, "max_tokens": limit, "temperature": 0}
            began = time.perf_counter()
            replies.append(http.post(f"{url}/v1/chat/completions", json=body).raise_for_status())
            seconds.append(time.perf_counter() - began)
            messages.append(replies[-1].json()["choices"][0]["message"])
    return seconds, replies


def gateway_config(common, names, **settings):
    model = {"args": common, "profiles": {name: {"args": profiles()[name]} for name in names}}
    return {"llama_server": real.llama_server(), "models": {"m": model}, **settings}


def compare_routing(folder, common, rounds):
    rng = random.Random(1)
    seconds = {"cold": defaultdict(list), "warm": defaultdict(list)}
    tokens = {"cold": Counter(), "warm": Counter()}
    with ExitStack() as stack:
        gateway = stack.enter_context(serve(folder, gateway_config(common, profiles())))
        urls = {GATEWAY: gateway.url}

        def start(name, profile):
            urls[name] = stack.enter_context(real.direct_server(*common, *profiles()[profile])).url
            converse(urls[name], [("Hi", 8)])  # the gateway's servers have been probed

        for name in profiles():
            start(name, name)
        for number in range(rounds + 1):
            phase = "warm" if number else "cold"
            for turns in workload(rng):
                for name in rng.sample(list(urls), len(urls)):
                    taken, replies = converse(urls[name], turns)
                    seconds[phase][name] += taken
                    tokens[phase][name] += sum(
                        r.json()["usage"]["completion_tokens"] for r in replies
                    )
            if number == 0:
                totals = {name: sum(seconds["cold"][name]) for name in profiles()}
                twinned = min(totals, key=totals.get)
                start(TWIN, twinned)
                for name in [name for name in totals if totals[name] > 2 * totals[twinned]]:
                    del urls[name]  # its loss is plain, and it would take most of the run
            print(
                f"round {number}:",
                {n: round(sum(s), 1) for n, s in seconds[phase].items()},
                flush=True,
            )
        records = gateway.requests()[::-1]
    report_routing(seconds, tokens, twinned, records)


def print_noise(one, twin):
    """Of the seconds of the same turns on two servers that run alike."""
    noise = 2 * math.hypot(*(a - b for a, b in zip(one, twin, strict=True))) / sum(one)
    print(f"\nNoise, as two standard errors of the difference between twins: {noise:.1%}")


def report_routing(seconds, tokens, twinned, records):
    print("\n| run | target | seconds | tokens | ÷ best fixed |\n|---|---|---|---|---|")
    for phase, taken in seconds.items():
        best = min(sum(taken[name]) for name in taken if name not in (GATEWAY, TWIN))
        for name, each in taken.items():
            label = f"{twinned}, a second server" if name == TWIN else name
            cells = f"{sum(each):.1f} | {tokens[phase][name]} | {sum(each) / best:.3f}"
            print(f"| {phase} | {label} | {cells} |")
    if seconds["warm"][TWIN]:
        print_noise(seconds["warm"][twinned], seconds["warm"][TWIN])
    cold = len(seconds["cold"][GATEWAY])
    for phase, part in (("cold", records[:cold]), ("warm", records[cold:])):
        routes = Counter(
            f"{r['content']} on {' > '.join(a['profile'] for a in r['attempts'])} ({r['reason']})"
            for r in part
        )
        print(f"{phase}:", "; ".join(f"{count} {route}" for route, count in sorted(routes.items())))


def stream_through_a_client(url, api, prompt, limit):
    """The seconds and the text of one answer, through the API's official client."""
    asked = {"model": "m", "stream": True, "extra_body": {"temperature": 0}}
    claude = anthropic.Anthropic(base_url=url, api_key="-", max_retries=0)
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
    began = time.perf_counter()
    if api == "messages":
        events = claude.messages.create(messages=user(prompt), max_tokens=limit, **asked)
        pieces = [event.delta.text for event in events if event.type == "content_block_delta"]
    elif api == "responses":
        events = gpt.responses.create(input=prompt, max_output_tokens=limit, **asked)
        pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    else:
        chunks = gpt.chat.completions.create(messages=user(prompt), max_tokens=limit, **asked)
        pieces = [choice.delta.content or "" for chunk in chunks for choice in chunk.choices]
    return time.perf_counter() - began, "".join(pieces)


def compare_rescue(folder, common):
    """A new gateway with no probe believes in the first profile, which here collapses."""
    columns = "left on the drafter, s | rescued, s | ratio | tokens before the move | same text"
    print(f"\n| API | {columns} |\n" + "|---" * 6 + "|")
    config = gateway_config(common, ["draft"], probe=False)
    for number, api in enumerate(("chat", "messages", "responses")):
        prompt = story(random.Random(number))[0].replace("a story", "a long story")
        (folder / api).mkdir()
        with real.direct_server(*common, *profiles()["draft"]) as direct:
            stuck, expected = stream_through_a_client(direct.url, api, prompt, RESCUE_TOKENS)
        with serve(folder / api, config) as gateway:
            rescued, text = stream_through_a_client(gateway.url, api, prompt, RESCUE_TOKENS)
            attempts = gateway.requests()[0]["attempts"]
        assert attempts[0]["profile"] == "draft"
        moved = f"{attempts[0]['generated_tokens']}, by {attempts[-1]['switch']}"
        cells = f"{stuck:.1f} | {rescued:.1f} | {rescued / stuck:.2f} | {moved}"
        print(f"| {api} | {cells} | {'yes' if text == expected else 'no'} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="warm ones, after the cold one")
    parser.add_argument("--threads", default="1")
    parser.add_argument("--only", choices=("routing", "rescue"))
    options = parser.parse_args()
    common = ["-m", str(real.model("360m-f32")), "-c", "4096", "-np", "1", "-t", options.threads]
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "rescue":
            compare_routing(Path(folder), common, options.rounds)
        if options.only != "routing":
            compare_rescue(Path(folder), common)


if __name__ == "__main__":
    main()
