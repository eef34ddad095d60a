import json
import runpy

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from tests.support.tools import REPOSITORY

GRAFANA = REPOSITORY / "deploy" / "grafana"
TEXT = (GRAFANA / "dashboards" / "draftgate.json").read_text(encoding="utf-8")
PANELS = [panel for panel in json.loads(TEXT)["panels"] if panel["type"] != "row"]


def test_the_file_is_what_the_sdk_builds():
    built = runpy.run_path(str(GRAFANA / "build_dashboard.py"))["build"]()
    assert built == TEXT, "run: python deploy/grafana/build_dashboard.py"


def test_the_sdk_reads_it_back_without_dropping_a_field():
    register_default_plugins()
    written = json.loads(TEXT)
    assert json.loads(JSONEncoder().encode(Dashboard.from_json(written))) == written


def test_every_panel_has_a_unit_a_description_and_a_place_of_its_own():
    taken = []
    for panel in PANELS:
        assert panel["fieldConfig"]["defaults"]["unit"] and panel["description"], panel["title"]
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        assert x + width <= 24
        taken += [(x + across, y + down) for across in range(width) for down in range(height)]
    assert len(taken) == len(set(taken))
