"""A command's speculation, read and written again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.speculation import Drafter, Speculation, read_speculation
from draftgate.engine.args.translation import translate
from draftgate.engine.process.binary import Program, inspect_binary
from tests.support.fake_llama import ERAS, fake_binary


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    return {era: inspect_binary(Program(fake_binary(folder, era=era))) for era in ERAS}


@given(
    era=st.sampled_from(["new", "current", "ik"]),
    length=st.integers(1, 16),
    p_min=st.sampled_from([0.0, 0.3, 0.85]),
    chained=st.booleans(),
)
def test_a_derived_config_reads_back_as_itself(builds, era, length, p_min, chained):
    head = Drafter("draft-mtp")
    args = translate(head.spelled(length, p_min, chained=chained), builds[era])[0]
    assert read_speculation(args, builds[era]) == Speculation(head, length, p_min, chained)


@given(st.lists(st.sampled_from(["--spec-type", "--spec-draft-n-max", "-md", "mtp:n_max=", "x"])))
def test_no_command_breaks_the_reading(builds, words):
    read = read_speculation(LlamaArgs(words), builds["new"])
    assert read is None or read.length == 8


@pytest.mark.parametrize(
    "more", ["--spec-draft-n-min 2", "--spec-type ngram-mod", "--spec-draft-n-max 0"]
)
def test_a_setting_that_the_search_does_not_vary_is_noticed(builds, more):
    args = LlamaArgs(f"--spec-type draft-mtp {more}".split())
    assert not read_speculation(args, builds["new"]).is_all
