"""Which of the files on a machine are taken as a model's drafters."""

import os
import subprocess
from dataclasses import replace

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config.command import config_from_command
from draftgate.drafters.discovery import find_drafters
from draftgate.drafters.matching import without_quantisation
from draftgate.drafters.target import Target
from draftgate.engine.args.drafters import TYPES
from draftgate.engine.args.llama_args import LlamaArgs, shell_join
from draftgate.engine.args.translation import translate
from draftgate.engine.process.binary import Program, inspect_binary
from draftgate.memory import read_devices
from draftgate.pool.models.catalogue import Catalogue
from draftgate.pool.models.plan import digest, make_plans
from draftgate.pool.models.stored import restore_searcher
from draftgate.search import Candidate
from draftgate.state.store import Store
from tests.support.drafters import WORDS, based_on, dflash, dflash2, dspark, gguf, model, snapshot
from tests.support.fake_llama import ERAS, fake_binary

HEAD = {"more": ["blk.11.nextn.eh_proj.weight"]}
TOKENS = "tokenizer.ggml.tokens"


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("builds")
    return {era: fake_binary(folder, era=era) for era in ERAS}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def find(binaries, tmp_path):
    def find(*words, era="current", more_types=()):
        info = inspect_binary(Program(binaries[era]))
        info = replace(info, spec_types=(*info.spec_types, *more_types))
        return find_drafters(Target.of([LlamaArgs(map(str, words))], {}, tmp_path, info))

    return find


@pytest.fixture
def catalogue(binaries, tmp_path):
    def catalogue(*words, store=None):
        config = config_from_command([str(binaries["current"]), *words], {}, tmp_path)[0]
        [plans] = make_plans(config, devices := read_devices())[0].values()
        return Catalogue(config, plans, devices, derives=True, store=store)

    return catalogue


def tried(found):
    return [(d.kind, d.path.name if d.path else "", d.longest) for d in found.to_try()]


def keys(catalogue):
    return {source.key for source in catalogue.sources}


def names(catalogue):
    return [catalogue.name_of(Candidate(s.key, s.default_length)) for s in catalogue.sources]


def test_a_head_is_found_where_the_build_can_run_it(tmp_path, find):
    file, head = model(tmp_path / "model.gguf", **HEAD), [("draft-mtp", "", 16)]
    assert [tried(find("-m", file, era=era)) for era in ERAS] == [[], head, head, head]


def test_among_unrelated_models_only_the_right_drafters_are_taken(tmp_path, find):
    adds = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 1}
    file = model(tmp_path / "model.gguf", top=based_on("maker/Big-3.6-27B") | adds)
    gguf(tmp_path / "small.gguf")
    dflash(tmp_path / "blocks.gguf", top=based_on("lab/Big-3.6-27B-DFlash"))
    gguf(tmp_path / "as-many-other-words.gguf", top={TOKENS: WORDS[::-1]})
    gguf(tmp_path / "another-kind-of-tokenizer.gguf", top={"tokenizer.ggml.model": "llama"})
    gguf(tmp_path / "another-first-token.gguf", top=adds | {"tokenizer.ggml.bos_token_id": 2})
    gguf(tmp_path / "embedder.gguf", pooling_type=3)
    gguf(tmp_path / "bert.gguf", "nomic-bert")
    gguf(tmp_path / "adapter.gguf", top={TOKENS: None})
    gguf(tmp_path / "head-of-another-family.gguf", "glm", layers=1, **HEAD)
    gguf(tmp_path / "too-large.gguf", layers=4, rows=512)
    model(tmp_path / "coarse-copy.gguf", bits="q2")
    dflash(tmp_path / "for-a-wider-model.gguf", embedding_length=5120)
    dflash(tmp_path / "for-a-deeper-model.gguf", target_layers=[1, 30])
    dflash(tmp_path / "for-other-words.gguf", top={TOKENS: WORDS[::-1]})
    dflash(tmp_path / "for-the-last-release.gguf", top=based_on("maker/Big-3.5-27B"))
    dflash(tmp_path / "for-no-stated-model.gguf", top={TOKENS: None})
    (tmp_path / "half-fetched.gguf").write_bytes(b"GGUF")
    (tmp_path / "gone.gguf").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe.gguf")
    found, plain = find("-m", file), ("draft-simple", "small.gguf", 16)
    assert tried(found) == [("draft-dflash", "blocks.gguf", 7), plain]
    assert len(found.drafters) == 2 and found.advice() == []
    assert tried(find("-m", file, era="new")) == [plain]


def test_subfolders_the_snapshot_and_other_repositories_are_searched(cache, find, monkeypatch):
    own = snapshot(cache, "quants/Big-GGUF")
    file = model(own / "Q8_0" / "Big-Q8_0.gguf")
    dspark(own / "dspark" / "dspark-Big.gguf")
    gguf(snapshot(cache, "quants/Big-GGUF", "b" * 40) / "MTP" / "mtp-Big.gguf", layers=1, **HEAD)
    dflash(snapshot(cache, "lab/Big-DFlash") / "Big-DFlash.gguf")
    gguf(file.parent / "a" / "b" / "small.gguf")
    expected = ["dspark-Big.gguf", "Big-DFlash.gguf", "mtp-Big.gguf", "small.gguf"]
    assert [name for _, name, _ in tried(find("-hf", "quants/Big-GGUF:Q8_0"))] == expected
    monkeypatch.setenv("HF_HUB_CACHE", str(cache / "elsewhere"))
    found = find("-m", file)
    assert [name for _, name, _ in tried(found)] == expected
    assert found.target.repository == "quants/Big-GGUF"


def test_a_link_that_cannot_be_followed_hides_no_drafter(tmp_path, find):
    (tmp_path / "a-loop").symlink_to("a-loop")
    drafter = dflash(tmp_path / "z.gguf")
    assert [each.path for each in find("-m", model(tmp_path / "m.gguf")).drafters] == [drafter]


def test_one_quantisation_is_tried_and_it_is_the_users_where_they_named_one(tmp_path, find):
    file = model(tmp_path / "model.gguf")
    for name, bits in {"BF16": "f16", "Q8_0": "q8", "UD-Q4_K_XL": "q4", "IQ2_XXS": "q2"}.items():
        dspark(tmp_path / f"dspark-{name}.gguf", bits=bits)
    assert tried(find("-m", file)) == [("draft-dspark", "dspark-UD-Q4_K_XL.gguf", 8)]
    assert tried(find("-m", file, "-md", "dspark-BF16.gguf"))[0][1:] == ("dspark-BF16.gguf", 8)
    assert without_quantisation("Qwen3.6-27B.q4_k_m") == "qwen3 6 27b"


def test_a_type_runs_where_the_help_lists_it_and_is_named_where_not(tmp_path, find, binaries):
    file = model(tmp_path / "model.gguf", **HEAD)
    assert "no drafter but its own MTP head. `draftgate drafters`" in find("-m", file).advice()[0]
    dflash2(tmp_path / "new.gguf")
    assert tried(found := find("-m", file)) == [("draft-mtp", "", 16)]
    assert "newer llama-server, with --spec-type draft-dflash2" in found.advice()[0]
    found = find("-m", file, more_types=["draft-dflash2"])
    assert (tried(found)[0], found.advice()) == (("draft-dflash2", "new.gguf", 7), [])
    # Builds ran DFlash2 as draft-dflash before it had a type of its own.
    info = inspect_binary(Program(binaries["current"]))
    for types, kind in ((info.spec_types, "draft-dflash"), (tuple(TYPES), "draft-dflash2")):
        args = translate(LlamaArgs(["-md", "new.gguf"]), replace(info, spec_types=types), tmp_path)
        assert args[0].spec_types() == [kind]


def test_a_dspark_that_keeps_its_anchor_drafts_one_less(tmp_path, find):
    dspark(tmp_path / "d.gguf", sample_from_anchor=False)
    assert tried(find("-m", model(tmp_path / "model.gguf"))) == [("draft-dspark", "d.gguf", 7)]


def test_sources_go_by_their_files_names_and_ngram_mod_is_one(tmp_path, catalogue):
    model(tmp_path / "model.gguf", **HEAD)
    dspark(tmp_path / "Big 3.6 DSpark (new).gguf")
    dflash(tmp_path / "mtp.gguf")
    gguf(tmp_path / "模型.gguf")
    dflash(tmp_path / "own.gguf", layers=3)
    mark = digest(("-md", str(tmp_path / "mtp.gguf")))[:4]
    assert sorted(names(catalogue("-m", "model.gguf", "-md", "own.gguf"))) == sorted(
        [
            "dflash-n3",
            "Big-3.6-DSpark-new-n3",
            "mtp-n3",
            f"mtp-{mark}-n3",
            "draft-n3",
            "ngram",
            "ngram-mod",
        ]
    )
    with_mod = catalogue("-m", "model.gguf", "--spec-type", "ngram-mod")
    assert "ngram-mod" not in names(with_mod)


def test_a_sources_key_is_the_last_releases_until_its_file_changes(tmp_path, catalogue):
    file, drafter, store = model(tmp_path / "m.gguf"), dspark(tmp_path / "d.gguf"), Store(tmp_path)
    first = catalogue("-m", "m.gguf", store=store)
    released = f"draft-dspark {digest(('-md', str(drafter)))}"
    assert released in keys(first) and not first.is_outdated()
    store.put("models", first.key, drafters=first.first_stamps)
    assert catalogue("-m", "m.gguf", store=store).sources == first.sources
    dspark(drafter, rows=32)
    second = catalogue("-m", "m.gguf", store=store)
    assert first.is_outdated() and second.key == first.key
    assert keys(first) - keys(second) == {released} and len(keys(second)) == len(keys(first))
    file.rename(tmp_path / "away")
    assert not second.is_outdated()
    (tmp_path / "away").rename(file)
    drafter.unlink()
    assert second.is_outdated()


def test_a_crash_is_remembered_until_the_file_changes(tmp_path, catalogue):
    def restarted():
        return restore_searcher(store, catalogue("-m", "m.gguf", store=store))

    model(tmp_path / "m.gguf")
    drafter, store = dspark(tmp_path / "d.gguf"), Store(tmp_path)
    first = restarted()
    [crashing] = [c for c in first.planner.upcoming() if c.source.startswith("draft-")]
    first.drop(crashing, "it crashes", 0.0, is_broken=True)
    found = first.planner.export().model_dump(mode="json")
    store.put("models", first.catalogue.key, replays=found, drafters=first.catalogue.first_stamps)
    assert not [c for c in restarted().planner.upcoming() if c.source.startswith("draft-")]
    dspark(drafter, rows=32)
    assert [c for c in restarted().planner.upcoming() if c.source.startswith("draft-")]


@given(st.binary(min_size=1, max_size=12).filter(lambda name: b"\0" not in name))
def test_any_name_survives_json_and_a_shell(tmp_path, name):
    path = tmp_path / "in" / os.fsdecode(name.replace(b"/", b"%2F") + b"\xff\x1b")
    target = Target(path, None, tmp_path, ())
    assert Target.from_json(orjson.loads(orjson.dumps(target.to_json()))) == target
    line = shell_join(["printf", "%s", str(path)])
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]) == os.fsencode(path)


@pytest.mark.parametrize(
    ("flags", "placed"),
    [
        ("", {"small-n3": None}),
        ("-dev CUDA1", {"small-n3": "CUDA1"}),
        ("--rpc box:1 -dev RPC0,CUDA1", {"small-n3": "RPC0,CUDA1", "small-local-n3": "CUDA1"}),
        ("--rpc box:1", {"small-n3": None, "small-local-n3": "none"}),
    ],
)
def test_a_drafter_keeps_to_the_commands_devices(tmp_path, catalogue, flags, placed):
    gguf(tmp_path / "small.gguf")
    found = catalogue("-m", str(model(tmp_path / "model.gguf")), *flags.split())
    drafters = [Candidate(s.key, s.default_length) for s in found.sources if not s.ngram]
    plans = map(found.plan_for, drafters)
    assert {plan.name: plan.launch.args.value("-devd") for plan in plans} == placed


@pytest.mark.parametrize(("devices", "moves"), [("RPC0,CUDA0", True), ("CUDA0,RPC0", False)])
def test_a_block_drafter_stays_with_the_output_layer(tmp_path, catalogue, devices, moves):
    dflash(tmp_path / "blocks.gguf")
    found = catalogue("-m", str(model(tmp_path / "model.gguf")), "--rpc", "box:1", "-dev", devices)
    assert "blocks-n3" in names(found) and ("blocks-local-n3" in names(found)) is moves
