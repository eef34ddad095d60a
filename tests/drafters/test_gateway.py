"""What a running gateway does with the drafters that it has, and with one that is fetched."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import gateway as gateways
from tests.support.drafters import WORDS, based_on, dflash, dspark, gguf, model
from tests.support.fake_llama import fake_binary, launches
from tests.support.gateway import wait_until
from tests.support.hub import mock_hub
from tests.support.searches import HEAD, SPEEDS

# It takes uvloop's place, whose sockets raise no audit events.
WATCHED_LOOP = """
import asyncio, json, sys
from draftgate.pool import pool

def note(event, args):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        with open("addresses", "a") as file:
            print(json.dumps(args[:2] if ".get" in event else args[1][:2]), file=file)

sys.addaudithook(note)
pool.LOOK_EVERY = 0.2
run = asyncio.run
"""


def environment(folder, hub):
    (folder / "loop").mkdir(exist_ok=True)
    (folder / "loop" / "uvloop.py").write_text(WATCHED_LOOP)
    return {
        "PYTHONPATH": os.pathsep.join([str(folder / "loop"), os.environ.get("PYTHONPATH", "")]),
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(folder / "hf"),
        "DRAFTGATE_STATE_DIR": str(folder / "state"),
        "DRAFTGATE_IDLE_AFTER": "0.05",
    }


def loaded(binary):
    argvs = [launch.argv for launch in launches(binary) if "-md" in launch.argv]
    return [Path(argv[argv.index("-md") + 1]).name for argv in argvs]


def tried(gateway, how):
    return " ".join(each["profile"] for each in gateway.model()["search"][how])


def test_only_the_right_drafters_load_and_nothing_connects_until_one_is_fetched(tmp_path):
    models = tmp_path / "models"
    file = model(models / os.fsdecode(b"Nov\xe1-8B.gguf"), top=based_on("maker/Nova-8B"))
    for number in range(1, 6):
        words = WORDS[number:] + WORDS[:number]
        gguf(models / f"other-{number}.gguf", top={"tokenizer.ggml.tokens": words})
        dflash(models / f"dflash-{number}.gguf", embedding_length=256 + 64 * number)
    broken = gguf(models / "broken.gguf")
    odd = dflash(models / os.fsdecode(b"caf\xe9.gguf"))
    when = {"-md": HEAD, str(broken): ["--fake-fail", "GGML_ASSERT failed"]}
    binary = fake_binary(tmp_path, *SPEEDS.split(), era="current", when=when)
    command = binary, "-m", file, "-c", 4096
    with mock_hub() as hub:
        hub.add("maker/Spark", {"spark/dspark.gguf": dspark(tmp_path / "a")}, "maker/Nova-8B")
        env = environment(tmp_path, hub)
        with gateways.run(tmp_path, *command, env=env) as gateway:
            wait_until(lambda: "caf" in tried(gateway, "measured"), 60, gateway.output)
            wait_until(lambda: "broken" in tried(gateway, "dropped"), 60, gateway.output)
            assert set(loaded(binary)) == {odd.name, broken.name} and not hub.requests
            lines = (tmp_path / "addresses").read_text().splitlines()
            hosts, ports = zip(*map(json.loads, lines), strict=True)
            assert set(hosts) == {"127.0.0.1"} and len(set(ports)) > 2
            # The log is written a moment late, so it may not name the latest backend yet.
            others = set(map(str, ports)) - {str(urlsplit(gateway.url).port)}
            wait_until(lambda: others <= set(re.findall(r"--port (\d+)", gateway.output())))

            crashes = loaded(binary).count(broken.name)
            fetch = [sys.executable, "-m", "draftgate", "drafters", "--fetch"]
            done = subprocess.run(fetch, env=os.environ | env, capture_output=True, cwd=tmp_path)
            assert b"The gateway will measure it" in done.stderr, done
            wait_until(lambda: "dspark" in tried(gateway, "measured"), 60, gateway.output)
            odd.unlink()
            wait_until(lambda: "caf" not in json.dumps(gateway.model()), 60, gateway.model)
            assert loaded(binary).count(broken.name) == crashes
