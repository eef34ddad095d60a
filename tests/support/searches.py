"""A model with an MTP head on the fake llama-server, and a gateway's search on it."""

import re

from tests.support.apis import CHAT
from tests.support.fake_llama import fake_binary, received
from tests.support.gateway import wait_until
from tests.support.gguf_files import write_model
from tests.support.scenes import Scene

# Nominal speeds, with no real wait. Lengths 1 to 4 give 1.48, 1.68, 1.75 and 1.73 times off.
SPEEDS = "--fake-speed 60 --fake-prefill-speed 20000 --fake-tokens 40 --fake-time-scale 0"
HEAD = ["--fake-draft-cost", 0.15, "--fake-acceptance", 0.7]
ROOM_FOR_ONE = {"memory": "1MiB"}
AT_ONCE = {"idle_after": 0.05}


def headed_model(folder):
    return write_model(folder / "model.gguf", layers=2, layer_mib=1, head=True)


def headed_binary(folder, *flags, head=(), era="new"):
    """`head` are more flags for a launch that uses it. A p-min or a chain only harms."""
    worse = ["--fake-acceptance", 0.4]
    when = {"draft-mtp": [*HEAD, *head], "ngram-simple,draft-mtp": [*HEAD, *worse], "0.3": worse}
    return fake_binary(folder, *SPEEDS.split(), *flags, era=era, when=when)


def searching(folder, *flags, head=(), args="", era="new", **settings):
    """A model `m` whose command has no speculation."""
    binary = headed_binary(folder, *flags, head=head, era=era)
    model = {"args": ["-m", str(headed_model(folder)), "-c", "4096", *args.split()], "search": True}
    config = {"llama_server": str(binary), "models": {"m": model}}
    return Scene(config | ROOM_FOR_ONE | AT_ONCE | settings, binary)


def wait_for_the_end(gateway, timeout=90):
    """Returns the status's `search`, once nothing more can be done and the winner is ready."""

    def ended():
        search, lines = gateway.model()["search"], re.findall(r"search: (.*)", gateway.output())
        attempt = search["next_attempt"]
        is_done = attempt is None or re.search("more of your requests|another try", attempt["why"])
        return is_done and lines and re.search(r" (stays|serves)\b", lines[-1]) and search

    return wait_until(ended, timeout, gateway.output)


def replays(binary):
    return [request for request in received(binary, CHAT) if "cache_prompt" in request["body"]]


def replayed(binary, text):
    return [request for request in replays(binary) if text in str(request["body"])]
