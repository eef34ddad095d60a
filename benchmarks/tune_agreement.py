"""Decode speed with speculation off, as `draftgate tune` and llama-benchy measure it.

Both tools take turns on one real llama-server. Install llama-benchy in an environment of its own
and name its executable:

    python -m benchmarks.tune_agreement PATH/TO/llama-benchy
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

from draftgate.demo.models import MODELS
from draftgate.prompts.filler import Filler, passage
from tests.support import real

MODEL = "135m-q8"


def by_tune(folder, url, options):
    config = {"state_dir": "state", "models": {"m": {"profiles": {"off": {"url": url}}}}}
    (folder / "draftgate.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "draftgate", "tune", "--json", "--content", "prose"]
    command += ["--concurrency", "1", "--runs", "1"]
    command += ["--depth", str(options.depth), "--tokens", str(options.tokens)]
    report = json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    return report["models"]["m"]["cells"][0]


def by_benchy(folder, url, book_url, prompt_tokens, options):
    result = folder / "benchy.json"
    flags = {
        "--base-url": f"{url}/v1",
        "--model": "m",
        "--tokenizer": hf_hub_download(MODELS[MODEL].repository, "tokenizer.json"),
        "--book-url": book_url,
        "--pp": prompt_tokens,
        "--tg": options.tokens,
        "--runs": 1,
        "--format": "json",
        "--save-result": result,
    }
    command = [options.benchy, "--skip-coherence", "--no-adapt-prompt", "--no-cache", "--exact-tg"]
    command += [str(word) for pair in flags.items() for word in pair]
    env = os.environ | {"HOME": str(folder)}
    for _ in range(3):
        ran = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        if speed := json.loads(result.read_text())["benchmarks"][0]["tg_throughput"]:
            return speed["mean"]
        print(f"llama-benchy gave no figure:\n{ran.stdout[-600:]}")
    raise SystemExit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchy")
    parser.add_argument("--depth", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "book.txt").write_text(passage(Filler.load().prose, 100_000, "book"), "utf-8")
        # llama-benchy takes its text from a URL, which llama-server can serve.
        arguments = ["-m", real.model(MODEL), "-c", str(2 * options.depth), "--path", folder]
        with real.direct_server(*arguments, "-np", "1") as server:
            for number in range(options.rounds):
                cell = by_tune(folder, server.url, options)
                book = f"{server.url}/book.txt"
                ours.append(cell["tokens_per_second"])
                theirs.append(by_benchy(folder, server.url, book, cell["prompt_tokens"], options))
                print(f"round {number + 1}: tune {ours[-1]:.2f}, llama-benchy {theirs[-1]:.2f}")
    for tool, speeds in (("tune", ours), ("llama-benchy", theirs)):
        print(f"{tool}: median {median(speeds):.2f} tok/s, {min(speeds):.2f} to {max(speeds):.2f}")
    print(f"ratio {median(ours) / median(theirs):.3f}, at {cell['prompt_tokens']} prompt tokens")


if __name__ == "__main__":
    main()
