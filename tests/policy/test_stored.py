import copy
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.policy.router import Router
from draftgate.policy.types import Reason
from draftgate.pool.models.stored import restore_router
from draftgate.state.store import Store
from tests.support.routing import PROFILES, Box, ask, cliff, pool


@pytest.fixture(scope="module")
def learned():
    box = Box(cliff, noise=0.1)
    for depth in (300, 6000, 3000, 4500) * 40:
        box.serve(ask(depth), drafted=100, accepted=60)
    box.router.observe_load("off", 3.0)
    box.router.observe_handoff(1000, 0.1)
    return box.router


def exported(router):
    parts = {name: router.export_profile(name) for name in ("draft", "off")}
    return json.loads(json.dumps(parts | {"traffic": router.export_traffic()}, allow_nan=False))


def restore(router, part, data):
    if part == "traffic":
        router.restore_traffic(data)
    else:
        router.restore_profile(part, data)


def test_a_restarted_router_routes_its_first_request_by_what_it_had_learned(learned):
    router = Router(PROFILES)
    for part, data in exported(learned).items():
        restore(router, part, data)
    for depth, profile in ((300, "draft"), (3000, "draft"), (4500, "off"), (30_000, "off")):
        decision = router.decide(ask(depth), pool())
        assert (decision.profile, decision.reason) == (profile, Reason.BEST)
    before = learned.decide(ask(4500), pool()).predicted
    assert router.decide(ask(4500), pool()).predicted == pytest.approx(before, rel=0.1)
    assert router.speeds("draft") == learned.speeds("draft")


def test_a_file_that_the_first_release_wrote_opens_whole(tmp_path):
    path = shutil.copy(
        Path(__file__).parents[1] / "state/data/speeds-c384207.json", tmp_path / "speeds.json"
    )
    written, store = json.loads(path.read_text()), Store(tmp_path)
    store.load()
    plans = {p.name: SimpleNamespace(name=p.name, profile=p, key=f"{p.name}-key") for p in PROFILES}
    router = restore_router(store, "model", plans)
    assert list(tmp_path.iterdir()) == [path]  # nothing was set aside as damaged
    now = exported(router)
    assert [now["traffic"]] == [model["traffic"] for model in written["models"].values()]
    for name, plan in plans.items():
        before = written["profiles"][plan.key]["speeds"]
        assert [row[:8] + row[9:] for row in now[name]["decode"]] == [
            row[:8] + row[9:] for row in before["decode"]
        ]
        assert all(now[name][part] == before[part] for part in ("table", "prefill", "load"))
    # What that release predicted.
    for depth, seconds in ((300, (4.98, 7.63)), (6000, (25.4, 16.0))):
        predicted = router.decide(ask(depth), pool()).predicted
        assert (predicted["draft"], predicted["off"]) == pytest.approx(seconds, rel=0.1)


def test_a_changed_profile_alone_starts_afresh(learned):
    router = Router(PROFILES)
    router.restore_profile("off", exported(learned)["off"])
    assert (router.knows("off"), router.knows("draft")) == (True, False)
    assert router.decide(ask(), pool()).profile == "draft"


def test_a_router_that_has_learned_nothing_can_be_restored():
    router = Router(PROFILES)
    for part, data in exported(Router(PROFILES)).items():
        restore(router, part, data)
    assert exported(router) == exported(Router(PROFILES))


@pytest.mark.parametrize("data", [None, [], "text", {}, {"decode": 3}])
@pytest.mark.parametrize("part", ["draft", "traffic"])
def test_the_wrong_shape_is_refused(part, data):
    with pytest.raises(ValueError, match=r"required|valid dictionary"):
        restore(Router(PROFILES), part, data)


JUNK = st.sampled_from([None, "1", [], True, -1, 0, 0.5, 1e-300, 1e14, -1e14, 10**400, math.nan])


@given(st.data())
def test_damage_is_refused_whole_or_does_no_harm(learned, data):
    parts = exported(learned)
    part = data.draw(st.sampled_from(sorted(parts)))
    damaged = copy.deepcopy(parts[part])
    rows = damaged[data.draw(st.sampled_from([key for key in damaged if damaged[key]]))]
    row = rows[data.draw(st.integers(0, len(rows) - 1))]
    row[data.draw(st.integers(0, len(row) - 1))] = data.draw(JUNK)
    box = Box(cliff)
    try:
        restore(box.router, part, damaged)
    except ValueError:
        assert exported(box.router) == exported(Router(PROFILES))
    for depth in (300, 6000, 300):
        assert all(0 <= seconds < math.inf for seconds in box.serve(ask(depth)).predicted.values())
    exported(box.router)
