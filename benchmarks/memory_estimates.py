"""Memory estimates beside what real llama-server processes report and hold.

The prompt cache is off, as its share is an allowance and not a prediction.
"""

from pathlib import Path

import httpx
import psutil

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.memory import estimate, measure, read_devices
from tests.support import real

MIB = 2**20
CASES = [
    (9222, "135m-q8", ""),
    (9222, "135m-q8", "-c 2048 -ctk q8_0 -ctv q8_0 -fa on"),
    (9222, "135m-q8", "--no-mmap -fa off"),
    (9222, "360m-f32", "-c 4096"),
    (9222, "360m-q8", "-c 4096 -md DRAFTER"),
    (8646, "135m-q8", ""),
    (8646, "360m-q8", "-c 4096 -md DRAFTER"),
]


def main():
    devices = read_devices()
    print("| build | model | flags | estimated MiB | measured MiB | ratio | resident MiB |")
    print("|---|---|---|---|---|---|---|")
    for build, model, flags in CASES:
        words = [str(real.model("135m-q8")) if w == "DRAFTER" else w for w in flags.split()]
        verbose = ["-lv", "4"] if build > 9000 else []
        args = LlamaArgs(["-m", str(real.model(model)), *words, "--cache-ram", "0", *verbose])
        estimated = estimate(args, {}, Path(), devices)
        with real.launched([real.conda_build(build), "-t", "1", *args.tokens]) as server:
            measured = measure(server.pid, server.output().splitlines(), args, estimated)
            body = {"prompt": "The tide came in. " * 20, "n_predict": 4}
            httpx.post(f"{server.url}/completion", json=body, timeout=120, trust_env=False)
            resident = psutil.Process(server.pid).memory_full_info().pss
        before, after = (sum(f.by_device().values()) / MIB for f in (estimated, measured))
        print(
            f"| b{build} | {model} | {flags} | {before:.0f} | {after:.0f} "
            f"| {before / after:.2f} | {resident / MIB:.0f} |"
        )


if __name__ == "__main__":
    main()
