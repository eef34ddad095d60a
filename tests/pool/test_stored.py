"""The stored results of the pool's probes."""

import json
from pathlib import Path

import pytest

from draftgate.state import probes
from draftgate.state.store import FILE_NAME
from tests.support.scenes import route_of, scene
from tests.support.virtual.gateway import serve

RELEASED = Path(__file__).parents[1] / "state" / "data" / "speeds-e158e6f.json"


def entries_with(field, state):
    return [e for part in ("models", "binaries") for e in state[part].values() if field in e]


@pytest.mark.parametrize(
    ("field", "model"),
    [
        ("toggle", probes.StoredToggle),
        ("moved", probes.StoredMove),
        ("handoff", probes.StoredHandoff),
    ],
)
def test_what_a_release_stored_opens(field, model):
    [entry] = entries_with(field, json.loads(RELEASED.read_text()))
    assert model.model_validate(entry[field]).root == entry[field]


@pytest.mark.parametrize("field", ["toggle", "moved", "handoff"])
def test_a_damaged_field_is_reported_and_found_out_again(tmp_path, field):
    setup, file = scene(tmp_path, era="old"), tmp_path / "state" / FILE_NAME
    with serve(tmp_path, setup.config):
        pass
    state = json.loads(file.read_text())
    [entry] = entries_with(field, state)
    entry[field] = {"a": [1]}
    file.write_text(json.dumps(state))
    with serve(tmp_path, setup.config) as gateway:
        assert route_of(gateway.chat("Hi", pin="off"))[0] == "off"
        assert gateway.profiles()["off"]["backend"] == "draft"
        assert f"its {field} field is not readable" in gateway.output()
