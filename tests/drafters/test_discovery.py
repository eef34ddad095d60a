"""Which drafters a model has, and a command's speculation read and written again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.drafters.discovery import drafters_for
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.speculation import Drafter, Speculation, read_speculation
from draftgate.engine.args.translation import translate
from draftgate.engine.files.gguf import read_gguf
from draftgate.engine.process.binary import Program, inspect_binary
from tests.support.fake_llama import ERAS, fake_binary
from tests.support.gguf_files import write_model

SMALL = {"layers": 2, "layer_mib": 16}


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    return {era: inspect_binary(Program(fake_binary(folder, era=era))) for era in ERAS}


def found(model, info):
    drafters = drafters_for(read_gguf(model), info)
    return [(d.kind, (d.args.value("-md") or "").rpartition("/")[2], d.longest) for d in drafters]


def test_a_head_is_found_where_the_build_can_run_it(tmp_path, builds):
    model = write_model(tmp_path / "model.gguf", head=True)
    head = [("draft-mtp", "", 16)]
    assert [found(model, builds[era]) for era in ERAS] == [[], head, head, head]


def test_only_files_that_suit_the_model_are_taken(tmp_path, builds):
    model = write_model(tmp_path / "model.gguf")
    block = {"architecture": "dflash", **SMALL}
    write_model(tmp_path / "small.gguf", **SMALL)
    write_model(tmp_path / "blocks.gguf", **block, keys={"block_size": 8})
    write_model(tmp_path / "for-a-wider-model.gguf", **block, keys={"embedding_length": 5120})
    write_model(tmp_path / "other-words.gguf", **SMALL, tokens=2000)
    write_model(tmp_path / "embedder.gguf", **SMALL, architecture="nomic-bert")
    write_model(tmp_path / "another-quant.gguf", layer_mib=128)
    (tmp_path / "half-fetched.gguf").write_bytes(b"GGUF")
    (tmp_path / "gone.gguf").symlink_to("nowhere")
    plain = ("draft-simple", "small.gguf", 16)
    assert found(model, builds["current"]) == [("draft-dflash", "blocks.gguf", 7), plain]
    assert found(model, builds["new"]) == [plain]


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
