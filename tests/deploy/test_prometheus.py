"""A real Prometheus, on the shipped config, scrapes a gateway whose drafter has a cliff at 4096."""

import json
import math
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.support import gateway
from tests.support.fake_llama import fake_binary, fake_model
from tests.support.real import free_port
from tests.support.tools import REPOSITORY, tool

KEY = "scrape-me"
BOARD = json.loads((REPOSITORY / "deploy/grafana/dashboards/draftgate.json").read_bytes())
PANELS = {panel["title"]: panel for panel in BOARD["panels"] if panel["type"] != "row"}
VARIABLES = {"$model": "glimmer", "$profile": ".*", "$__range": "1h", "$__interval": "1m"}
SPEEDS = "--fake-speed 41 --fake-draft-speed 71 --fake-cliff 4096 --fake-cliff-speed 20"


class Prometheus:
    def __init__(self, client):
        self.client = client

    def get(self, path, **params):
        response = self.client.get(path, params=params)
        assert response.status_code == 200, response.text
        return response.json()["data"]

    def query(self, expression, *labels, **variables):
        """Values by the given labels, or by all of them."""
        for name, value in (VARIABLES | {f"${k}": v for k, v in variables.items()}).items():
            expression = expression.replace(name, value)
        return {
            tuple(row["metric"][name] for name in labels or row["metric"]): float(row["value"][1])
            for row in self.get("query", query=expression)["result"]
        }

    def panel(self, title, *labels, **variables):
        return self.query(PANELS[title]["targets"][0]["expr"], *labels, **variables)

    def scraped_since(self, moment, up=1):
        try:
            return self.query(f"timestamp(up) > {moment} and up == {up}")
        except (httpx.TransportError, AssertionError):  # it is still starting
            return False


@contextmanager
def scraping(folder, target, key_file):
    shipped = REPOSITORY / "deploy" / "prometheus"
    shutil.copy(shipped / "alerts.yaml", folder)
    config = (shipped / "prometheus.yaml").read_text()
    here = {"draftgate:8080": target, "/secrets/scrape-key": str(key_file), ": 5s": ": 500ms"}
    for in_compose, replacement in here.items():
        assert in_compose in config
        config = config.replace(in_compose, replacement)
    (folder / "prometheus.yaml").write_text(config)
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=warn"]
    process = subprocess.Popen(
        [tool("prometheus"), *flags, f"--web.listen-address={address}"], cwd=folder
    )
    try:
        with httpx.Client(base_url=f"http://{address}/api/v1/") as client:
            yield Prometheus(client)
    finally:
        process.kill()
        process.wait()


def converse(server, profile, then, words):
    """A first turn on one profile, and a follow-up on another."""
    messages = [{"role": "user", "content": f"{profile} {then} {words} " + "x " * words}]
    for pin in (profile, then):
        reply = server.chat(messages, pin).raise_for_status().json()
        messages += [reply["choices"][0]["message"], {"role": "user", "content": "Go on."}]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    config = {
        "api_keys": [KEY],
        "llama_server": str(fake_binary(folder, *SPEEDS.split(), "--fake-time-scale", "0.01")),
        "models": {
            "glimmer": {
                "args": ["-m", str(fake_model(folder))],
                "profiles": {"draft": {"args": "--spec-type ngram-simple"}},
            }
        },
    }
    key_file = folder / "scrape-key"
    with (
        gateway.serve(folder, config) as server,
        scraping(folder, server.url.removeprefix("http://"), key_file) as prometheus,
    ):
        # On a first `up`, Prometheus can start before the gateway's container has made the key.
        gateway.wait_until(
            lambda: prometheus.scraped_since(0, up=0), 60, "no scrape without the key"
        )
        key_file.write_text(f"{KEY}\n")
        gateway.wait_until(lambda: prometheus.scraped_since(0), 60, "no scrape with the key")
        for words in (3000, 6000):
            for profile, then in [("off", "off"), ("draft", "draft"), ("draft", "off"), ("", "")]:
                converse(server, profile, then, words)
        server.http.post("/draftgate/search", json={}, timeout=60).raise_for_status()  # an audit
        ended = time.time() + 0.2
        gateway.wait_until(
            lambda: prometheus.scraped_since(ended), 60, "no scrape after the traffic"
        )
        yield server, prometheus


@pytest.fixture
def prometheus(stack):
    return stack[1]


def test_promtool_passes_the_metrics(stack):
    metrics = stack[0].http.get("/metrics").raise_for_status().content
    subprocess.run([tool("promtool"), "check", "metrics"], input=metrics, check=True)


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_gets_data(prometheus, title):
    for target in PANELS[title]["targets"]:
        values = prometheus.query(target["expr"]).values()
        assert values and all(map(math.isfinite, values)), target["expr"]
        # A label that a legend or a transformation names must be in the result.
        named = re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
        named += re.findall(r'"(?:row|column)Field": "(\w+)"', json.dumps(PANELS[title]))
        assert prometheus.query(target["expr"], *named)


def test_the_cliff_shows_at_4096(prometheus):
    speeds = prometheus.panel("Speed by context", "profile", "context")
    expected = {("draft", "4096"): 71, ("draft", "8192"): 20}
    expected |= {("off", "4096"): 41, ("off", "8192"): 41}
    assert speeds == pytest.approx(expected, rel=0.05)


def test_the_top_row_tells_what_happened(prometheus):
    assert prometheus.panel("Health") == {(): 0}
    assert 20 < prometheus.panel("Speed now")[()] < 71
    assert 0.3 < prometheus.panel("Requests speculating")[()] < 0.7
    speed_up = "Decode speed-up over off (estimate)"
    assert prometheus.panel(speed_up, profile="off")[()] == pytest.approx(1)
    assert prometheus.panel(speed_up, profile="draft")[()] < 0.95  # pinned past its cliff


def test_the_verdict_row_agrees_with_the_status(stack):
    server, prometheus = stack
    gain = server.model()["gain"]
    assert gain["low"] > 1.2 and "collapses past 4k" in " ".join(server.model()["advice"])
    assert prometheus.panel("Times your command")[()] == pytest.approx(gain["ratio"], abs=0.01)
    assert prometheus.panel("Time saved")[()] > 0


def test_the_variables_offer_the_model_and_its_profiles(prometheus):
    offered = {}
    for variable in BOARD["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            offered[variable["name"]] = {name for (name,) in prometheus.query(*match.groups())}
    assert offered == {"model": {"glimmer"}, "profile": {"draft", "off"}}


def test_the_alerts_are_loaded_and_read_series_that_exist(prometheus):
    [group] = prometheus.get("rules")["groups"]
    for rule in group["rules"]:
        selectors = re.findall(r"\b(?:draftgate_\w+|up)(?:\{[^}]*\})?", rule["query"])
        assert selectors and all(map(prometheus.query, selectors)), rule["name"]
