"""Files that releases have written open whole. tests/policy/test_stored.py has the first one's."""

import json
from pathlib import Path

from draftgate.config.load import load_config
from draftgate.memory import read_devices
from draftgate.pool.models.plan import digest, make_plans
from tests.support.gateway import serve
from tests.support.scenes import route_of
from tests.support.searches import searching


def test_the_second_releases_winner_serves_and_its_estimates_join_no_measurement(tmp_path):
    setup = searching(tmp_path, idle_after="1h")
    with serve(tmp_path, setup.config) as gateway:
        path = gateway.state_dir / "speeds.json"
    # Its keys come from the paths that it was written with.
    config = load_config(tmp_path / "draftgate.yaml")
    command = make_plans(config, read_devices())[0]["m"]["off"].key
    keys = {"search": digest("search", command), "gain": digest("gain", ("m", command))}
    written = json.loads((Path(__file__).parent / "data/speeds-e158e6f.json").read_text())
    written["models"] = {
        next((keys[field] for field in keys if field in entry), key): entry
        for key, entry in written["models"].items()
    }
    path.write_text(json.dumps(written))

    with serve(tmp_path, setup.config) as gateway:
        assert route_of(gateway.chat("Hello"))[0] == "mtp-n3"
        gain, search = gateway.model()["gain"], gateway.model()["search"]
    assert gain["earlier_estimate"] == {"ratio": 1.74, "requests": 3}
    assert (gain["ratio"], gain["requests"], gain["pending_requests"]) == (None, 0, 1)
    [winner] = [row for row in search["measured"] if row["profile"] == search["winner"]]
    assert (winner["ratio"], winner["earlier_estimate"], len(search["measured"])) == (
        None,
        1.737,
        8,
    )
    assert not list(path.parent.glob("*.damaged*"))
    now = json.loads(path.read_text())["models"]
    assert all(now[key][field] == written["models"][key][field] for field, key in keys.items())
