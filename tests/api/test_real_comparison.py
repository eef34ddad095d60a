"""The gateway beside the server that it replaces, alone and as a router, field by field.

A field that only the gateway has is no difference. Any other must have a row in docs/api.md.
"""

import json
import re
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

import httpx
import pytest

from tests.support import gateway, real
from tests.support.apis import is_added
from tests.support.gateway import user, wait_until
from tests.support.gguf_files import write_projector
from tests.support.hub_cache import put_in_cache

pytestmark = pytest.mark.real

MANUAL = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
OWN_ERROR, ANY = "The gateway's own errors", "Every route"
QUIET = {"DRAFTGATE_PROBE": "false", "DRAFTGATE_EXPLORE": "false"}
SMALL = ["-t", 1, "-c", 512, "-np", 2, "--no-warmup", "--offline"]
# Two starts of the bare server differ in these too, so only their types are compared.
RANDOM = re.compile(
    r"(^|\.)(created(_at)?|completed_at|media_marker|id_task|\w+_(ms|per_second))$"
    r"|^(\d+\.)?(response\.|message\.|item\.)?(output\.\d+\.)?(item_)?id$"
)
FRAMING = {"content-length", "transfer-encoding", "connection", "keep-alive"}
GREEDY = {"temperature": 0, "seed": 1}
CHAT = {"messages": user("Hi"), "max_tokens": 3, **GREEDY}
RESPONSE = {"input": "Hi", "max_output_tokens": 3, **GREEDY}
PROMPT = {"prompt": "One two", "n_predict": 3, **GREEDY}
POSTED = {
    **dict.fromkeys(("/v1/chat/completions", "/chat/completions", "/v1/messages"), CHAT),
    **dict.fromkeys(("/v1/responses", "/responses"), RESPONSE),
    **dict.fromkeys(("/v1/completions", "/completions", "/completion"), PROMPT),
    **dict.fromkeys(("/apply-template", "/v1/messages/count_tokens"), CHAT),
    **{path: {"input": "Hi"} for path in ("/v1/embeddings", "/embeddings", "/embedding")},
    **{path: {"query": "a", "documents": ["b"]} for path in ("/v1/rerank", "/reranking")},
    "/v1/chat/completions/input_tokens": CHAT,
    "/v1/responses/input_tokens": RESPONSE,
    "/tokenize": {"content": "Hi"},
    "/detokenize": {"tokens": [300]},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/props": {},
    "/slots/0?action=erase": {},
}


def documented():
    """The first two columns of the manual's table of differences."""
    table = MANUAL.partition("## Differences from llama-server")[2].partition("\n## ")[0]
    for row in re.findall(r"^\|(.*?)\|(.*?)\|.*\w.*\|$", table, re.MULTILINE):
        routes, names = (re.findall("`(.+?)`", cell) for cell in row)
        yield from product(routes or [row[0].strip()], names or ["HTTP"])


def fields(value, path=""):
    if isinstance(value, dict | list) and value:
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        nested = (fields(item, f"{path}.{key}".lstrip(".")) for key, item in pairs)
        length = {f"{path}.length".lstrip("."): len(value)} if isinstance(value, list) else {}
        return length | {name: leaf for each in nested for name, leaf in each.items()}
    return {path: type(value).__name__ if RANDOM.search(path) else value}


def seen(reply):
    kind = reply.headers.get("content-type", "")
    found = {name.title(): value for name, value in reply.headers.items() if name not in FRAMING}
    found["HTTP"] = reply.status_code
    body = reply.json() if "json" in kind else {}
    if "event-stream" in kind:
        body = [json.loads(data) for data in re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)]
        body = [event for event in body if not is_added(event)]
    for name in {"data", "models"} & set(body if isinstance(body, dict) else ()):
        body[name] = {entry.get("id", entry.get("name")): entry for entry in body[name]}
    return found | fields(body)


class Pair:
    def __init__(self, bare, served):
        self.clients = (bare, served.http)
        self.served = served
        self.differences = {}

    def compare(self, method, target, body=None, **options):
        replies = [c.request(method, target, json=body, **options) for c in self.clients]
        theirs, ours = map(seen, replies)
        route = f"{method} {target.partition('?')[0]}"
        if theirs["HTTP"] == ours["HTTP"] and isinstance(ours.get("error.code"), str):
            route = OWN_ERROR
        if theirs["HTTP"] != ours["HTTP"]:
            theirs = {"HTTP": theirs["HTTP"]}
        for name, value in theirs.items():
            if ours.get(name, "absent") != value:
                self.differences[route, name] = (target, value, ours.get(name, "absent"))
        return replies[1]

    def undocumented(self):
        rows = list(documented())
        return {
            (route, name): values
            for (route, name), values in self.differences.items()
            if not any(where in (route, ANY) and fnmatchcase(name, which) for where, which in rows)
        }

    def wait_for(self, name, status):
        for client in self.clients:

            def statuses(client=client):
                return {m["id"]: m["status"]["value"] for m in client.get("/models").json()["data"]}

            wait_until(lambda: statuses()[name] == status, 60, statuses)


@contextmanager
def side_by_side(folder, *args, env=None, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with (
        real.direct_server(*args, env=env) as bare,
        httpx.Client(base_url=bare.url, headers=headers, timeout=120, trust_env=False) as client,
        gateway.run(folder, real.llama_server(), *args, env=QUIET | (env or {}), key=key) as served,
    ):
        pair = Pair(client, served)
        try:
            yield pair
        finally:
            stop_children(client)
    if undocumented := pair.undocumented():
        pytest.fail("\n".join(f"{where}: {values}" for where, values in undocumented.items()))


def stop_children(client):
    """A router that is killed leaves its models' processes running for a while."""
    for entry in client.get("/models").json()["data"]:
        if entry.get("status", {}).get("value", "unloaded") != "unloaded":
            client.post("/models/unload", json={"model": entry["id"]})


def test_a_server_with_one_model(tmp_path):
    args = ["-m", real.tiny_model("window"), "--alias", "m", "--tags", "x", "--api-key", "k"]
    args += ["--mmproj", write_projector(tmp_path / "eyes.gguf")]
    with side_by_side(tmp_path, *args, *SMALL, key="k") as pair:
        assert "multimodal" in pair.compare("GET", "/models").json()["models"][0]["capabilities"]
        for path in ("/health", "/v1/health", "/v1/models", "/models", "/props", "/lora-adapters"):
            assert pair.compare("GET", path).status_code == 200
            pair.compare("GET", path, headers={"authorization": "Bearer wrong"})
        for path in (
            "/props?model=x&autoload=false",
            "/metrics",
            "/tools",
            "/cors-proxy",
            "/none",
            "/v1/stream",
        ):
            pair.compare("GET", path)
        for path, body in POSTED.items():
            pair.compare("POST", path, {"model": "any name", "cache_prompt": False, **body})
        for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions"):
            pair.compare("POST", path, {"stream": True, "cache_prompt": False, **POSTED[path]})
        pair.compare("POST", "/v1/chat/completions", CHAT | {"messages": user("word " * 600)})
        pair.compare("POST", "/v1/chat/completions", {"model": "m"})
        pair.compare("POST", "/lora-adapters", [])
        assert pair.compare("GET", "/slots?fail_on_no_slot=1").status_code == 200


def test_a_router(tmp_path):
    weights, cached = real.tiny_model("window"), "birds/Tit-GGUF:Q8_0"
    put_in_cache(tmp_path / "hub", "birds/Tit-GGUF", "tit-Q8_0.gguf", weights)
    put_in_cache(tmp_path / "hub", "birds/Tit-GGUF", "README.md")
    eyes = write_projector(tmp_path / "eyes.gguf")
    (tmp_path / "p.ini").write_text(
        f"[heron]\nmodel = {weights}\nmmproj = {eyes}\nalias = grey\ntags = b,a\n"
        f"[owl]\nmodel = {weights}\nsleep-idle-seconds = 1\n"
    )
    args = ["--models-preset", tmp_path / "p.ini", "--models-max", 1, *SMALL]
    with side_by_side(tmp_path, *args, env={"LLAMA_CACHE": str(tmp_path / "hub")}) as pair:
        for path in ("/health", "/v1/models", "/props", "/slots", "/props?model=x"):
            pair.compare("GET", path)
        for path in ("/props", "/slots"):
            assert pair.compare("GET", f"{path}?model=heron&autoload=false").status_code == 400
        for path in ("/v1/chat/completions", "/tokenize", "/models/load", "/models/unload"):
            for named in ({}, {"model": "x"}):
                assert pair.compare("POST", path, CHAT | named).is_client_error
        pair.compare("POST", "/v1/chat/completions?autoload=false", CHAT | {"model": "heron"})
        pair.compare("POST", "/models/unload", {"model": "heron"})
        pair.wait_for("heron", "unloaded")

        assert pair.compare("POST", "/models/load", {"model": "grey"}).json() == {"success": True}
        pair.wait_for("heron", "loaded")
        pair.compare("POST", "/models/load", {"model": "heron"})
        for path in ("/models", "/props?model=grey&autoload=false", "/slots?model=heron"):
            assert pair.compare("GET", path).status_code == 200

        def is_asleep_though_polled():
            pair.served.http.get("/slots?model=owl").raise_for_status()
            return pair.served.http.get("/props?model=owl").json()["is_sleeping"]

        pair.compare("POST", "/tokenize", {"model": "owl", "content": "Hi"})
        wait_until(is_asleep_though_polled)
        pair.wait_for("owl", "sleeping")

        reply = pair.compare("POST", "/v1/chat/completions", CHAT | {"model": cached})
        assert reply.json()["model"] == cached
        pair.wait_for("heron", "unloaded")
        assert pair.compare("POST", "/models/unload", {"model": cached}).status_code == 200
        pair.wait_for(cached, "unloaded")
        pair.compare("GET", "/v1/models")
        pair.compare("DELETE", "/models?model=heron")
        pair.compare("POST", "/models", {})
