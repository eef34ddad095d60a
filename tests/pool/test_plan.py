import os
from pathlib import Path

import pytest

from draftgate.config.load import validate
from draftgate.engine.binary import BinaryInfo
from draftgate.engine.launch import Launch
from draftgate.engine.llama_args import LlamaArgs
from draftgate.memory import read_devices
from draftgate.pool.plan import make_plans
from tests.support.scenes import scene


def launch(args, **env):
    return Launch(Path("server"), LlamaArgs(f"-m a {args}".split()), env, Path(), BinaryInfo())


@pytest.mark.parametrize(
    ("host", "guest", "fields"),
    [
        ("-md d --draft-max 8", "", {"speculative.n_max": 0}),
        ("-md d --draft-max 8", "-md d --draft-max 2", {"speculative.n_max": 2}),
        ("-md d --draft-max 8", "-md d", None),  # the default length is not known
        ("-md d", "-md other", None),
        ("-md d --n-cpu-moe 13", "", None),
    ],
)
def test_a_toggle_stands_in_only_for_a_profile_that_differs_in_nothing_else(host, guest, fields):
    assert launch(host).toggle_for(launch(guest)) == fields
    assert launch(host, CUDA_VISIBLE_DEVICES="1").toggle_for(launch(guest)) is None


def test_a_change_starts_afresh_for_that_profile_only(tmp_path):
    setup, devices = scene(tmp_path), read_devices()

    def changed_by(change):
        before = make_plans(validate(setup.config), devices)[0]["m"]
        change()
        after = make_plans(validate(setup.config), devices)[0]["m"]
        return {name for name in before if before[name].key != after[name].key}

    draft = setup.model["profiles"]["draft"]
    assert changed_by(lambda: draft.update(max_context=4096)) == set()
    assert changed_by(lambda: draft["args"].extend(["--spec-draft-n-max", "5"])) == {"draft"}
    assert changed_by(lambda: os.utime(tmp_path / "drafter.gguf", (1, 1))) == {"draft"}
    assert changed_by(lambda: os.utime(setup.binary, (1, 1))) == {"draft", "off"}
