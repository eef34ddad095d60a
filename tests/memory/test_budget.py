import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.errors import ConfigError
from draftgate.memory import Budget, Footprint, after_out_of_memory, stated
from tests.support.machines import GIB, LAPTOP, RTX_5090, SPARK, TWO_CARDS


def test_one_size_limits_the_gpus_or_else_the_host():
    assert Budget.create(2 * GIB, LAPTOP).limits == {"host": 2 * GIB}
    assert Budget.create(100 * GIB, SPARK).limits == {"host": 100 * GIB}
    assert Budget.create(20 * GIB, RTX_5090).limits["gpu0"] == 20 * GIB
    limits = Budget.create(60 * GIB, TWO_CARDS).limits
    assert limits == {"host": 116 * GIB, "gpu0": 12 * GIB, "gpu1": 48 * GIB}


def test_devices_are_named_as_people_name_them():
    limits = Budget.create({"CUDA0": 1, "1": 2, "RAM": 3}, TWO_CARDS).limits
    assert limits == {"gpu0": 1, "gpu1": 2, "host": 3}
    assert Budget.create({"gpu0": 5}, SPARK).limits == {"host": 5}
    with pytest.raises(ConfigError, match="the devices here are host, gpu0"):
        Budget.create({"gpu1": 1}, RTX_5090)
    with pytest.raises(ConfigError, match="Write host, gpu0"):
        Budget.create({"disk": 1}, RTX_5090)


def test_mapped_weights_count_once_for_each_file():
    budget = Budget({"host": 100})
    same, other = Footprint({"host": 10}, {"a": 60}), Footprint({"host": 10}, {"b": 60})
    assert budget.fits([same] * 4)
    assert budget.excess([same] * 5) == {"host": 10}
    assert not budget.fits([same, other])


def test_a_backend_too_big_for_its_device_is_still_tried_there_alone():
    budget = Budget({"host": 100, "gpu0": 10, "gpu1": 10})
    huge = Footprint({"host": 1, "gpu0": 50})
    assert budget.fits([huge])
    assert budget.fits([huge, Footprint({"host": 1, "gpu1": 5})])
    assert not budget.fits([huge, Footprint({"host": 1, "gpu0": 1})])


def test_a_stated_size_replaces_the_estimate_where_the_model_lives():
    on_cpu = Footprint({"host": 5}, {"a": 60})
    on_gpus = Footprint({"host": 5, "gpu0": 10, "gpu1": 30}, {"a": 1})
    assert stated(None, on_cpu) is on_cpu
    assert stated(20, on_cpu).by_device() == {"host": 20}
    assert stated(20, on_gpus).by_device() == {"host": 6, "gpu0": 5, "gpu1": 15}
    assert stated({"cuda1": 7}, on_gpus).by_device() == {"host": 6, "gpu1": 7}
    assert stated({"host": 7}, on_gpus).by_device() == {"host": 7, "gpu0": 10, "gpu1": 30}


footprints = st.builds(
    Footprint,
    st.fixed_dictionaries(
        {"host": st.integers(1, 9 * GIB)}, optional={"gpu0": st.integers(0, 9 * GIB)}
    ),
    st.dictionaries(st.sampled_from("ab"), st.integers(0, 9 * GIB)),
)


@settings(derandomize=True, deadline=None)
@given(footprints, st.lists(footprints, min_size=1, max_size=3))
def test_what_ran_out_of_memory_never_loads_beside_the_same_backends_again(failed, others):
    budget = Budget.create("auto", RTX_5090)
    corrected = after_out_of_memory(failed, others, budget)
    assert not budget.fits([corrected, *others])
    assert budget.fits([corrected])
    assert Footprint.from_json(json.loads(json.dumps(corrected.to_json()))) == failed


@pytest.mark.parametrize(
    "damage", [{"private": []}, {"private": {"host": -1}}, {"shared": {"a": "1"}}, {"source": "x"}]
)
def test_a_damaged_footprint_is_refused(damage):
    with pytest.raises(ValueError, match="FootprintState"):
        Footprint.from_json(Footprint({"host": 1}).to_json() | damage)
