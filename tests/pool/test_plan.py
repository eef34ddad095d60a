import os
from pathlib import Path

import pytest

from draftgate.config.load import validate
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.process.binary import BinaryInfo, Program
from draftgate.memory import read_devices
from draftgate.pool.models import plan
from draftgate.pool.models.plan import make_plans
from tests.support import machines
from tests.support.scenes import scene


def launch(args, **env):
    return Launch(
        Program(Path("server")), LlamaArgs(f"-m a {args}".split()), env, Path(), BinaryInfo()
    )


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


# As release c384207 computed them.
RELEASED_KEYS = {
    ("old", "-md drafter.gguf --draft-max 4 -c 512"): "64c523ef6dcf75ce62d6 9f315c0888617194cfb1",
    (
        "new",
        "-md drafter.gguf --draft-max 4 --np 1 -fa",
    ): "234d4de1046aea2feabc 9f315c0888617194cfb1",
    ("new", "--spec-type ngram-simple --alias x"): "dc511a8173be3c3031f1 9f315c0888617194cfb1",
    (
        "current",
        "-md drafter.gguf -lm none -cms 64 -ag",
    ): "06b16ec563cc87e9b74e 9f315c0888617194cfb1",
    (
        "current",
        "--load-mode none --agent --spec-type ngram-mod -dio",
    ): "8cf6cdf2f4907baccd2e 9f315c0888617194cfb1",
    (
        "ik",
        "--spec-type ngram-mod:n_max=8,n_min=2 -ngl 99 --jinja",
    ): "7e30924b70691b87db93 9f315c0888617194cfb1",
}


@pytest.mark.parametrize(("era", "args"), RELEASED_KEYS)
def test_a_profile_keeps_the_key_that_its_speeds_are_stored_under(tmp_path, monkeypatch, era, args):
    monkeypatch.setattr(plan, "_identity", lambda path: (path.name, 1, 2))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    config = scene(tmp_path, era=era).config | {"base_dir": tmp_path}
    config["models"]["m"] = {"args": "-m model.gguf", "profiles": {"p": {"args": args}}}
    plans = make_plans(validate(config), machines.RTX_5090)[0]["m"]
    assert f"{plans['p'].key} {plans['off'].key}" == RELEASED_KEYS[era, args]
