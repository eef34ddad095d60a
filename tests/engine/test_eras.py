import os
import re

import pytest

from draftgate.config.fields import read_args
from draftgate.engine.args import flags, variables
from draftgate.engine.args.translation import translate
from draftgate.engine.process.binary import BinaryInfo, Program, ask_binary, inspect_binary, refusal
from draftgate.errors import DraftgateError
from tests.support import real
from tests.support.fake_llama import fake_binary
from tests.support.gguf_files import write_model

OLD, NEW, CURRENT, IK = "old", "new", "current", "ik"
MOD = "--spec-type ngram-mod"
SIMPLE = "--spec-type ngram-simple"
TRANSLATIONS = [
    (
        NEW,
        "-md b --draft 8 --draft-min 2 --draft-p-min 0 -cd 64",
        "-md b --spec-draft-n-max 8 --spec-draft-n-min 2 --draft-p-min 0 --spec-type draft-simple",
    ),
    (
        NEW,
        f"{MOD} --spec-ngram-size-n 9 --spec-ngram-size-m 5 --draft-min 4 --draft-max 32",
        f"{MOD} --spec-ngram-mod-n-match 9 --spec-ngram-mod-n-min 4 --spec-ngram-mod-n-max 32",
    ),
    (NEW, f"{MOD} --draft-max 16", f"{MOD} --spec-ngram-mod-n-max 16 --spec-ngram-mod-n-min 0"),
    (
        NEW,
        "--spec-type ngram-map-k4v --spec-ngram-size-m 5 --spec-ngram-min-hits 2",
        "--spec-type ngram-map-k4v --spec-ngram-map-k4v-size-m 5 --spec-ngram-map-k4v-min-hits 2",
    ),
    (NEW, f"-md b {SIMPLE}", f"-md b {SIMPLE},draft-simple"),
    (NEW, "-md b --spec-type none", "-md b --spec-type draft-simple"),
    (NEW, "-md my-MTP-head.gguf", "-md my-MTP-head.gguf --spec-type draft-mtp"),
    (NEW, "--np 1 -fa -jinja -ctx-size 8 --ngl 0", "-np 1 -fa on --jinja --ctx-size 8 -ngl 0"),
    (NEW, "--load-mode mlock", "--no-mmap --mlock"),
    (
        OLD,
        "--spec-draft-model b --spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0 "
        "--spec-draft-ngl 0",
        "--model-draft b --draft-max 8 --draft-p-min 0 --n-gpu-layers-draft 0",
    ),
    (
        OLD,
        f"{SIMPLE} --spec-ngram-simple-size-n 6 --spec-ngram-mod-n-max 3",
        f"{SIMPLE} --spec-ngram-size-n 6",
    ),
    (
        OLD,
        f"-md b {MOD},draft-simple,ngram-simple --spec-ngram-mod-n-match 9",
        f"-md b {MOD} --spec-ngram-size-n 9",
    ),
    (
        OLD,
        "--spec-default --no-ui",
        f"{MOD} --spec-ngram-size-n 24 --draft-min 48 --draft-max 64 --no-webui",
    ),
    (CURRENT, "-md b --draft 8", "-md b --spec-draft-n-max 8 --spec-type draft-simple"),
    (CURRENT, "-md dflash.gguf --np 1", "-md dflash.gguf -np 1 --spec-type draft-dflash"),
    (IK, "-md b", "-md b --spec-type draft"),
    (IK, "-md b --draft-max 8 --draft-p-min 0", "-md b --spec-type draft:n_max=8,p_min=0"),
    (
        IK,
        "--spec-type draft-mtp,ngram-mod --spec-draft-n-max 2 --spec-ngram-mod-n-match 9",
        "--spec-type ngram-mod:ngram_size_n=9 --spec-type mtp:n_max=2",
    ),
    (IK, "--spec-type mtp:p_min=0 --spec-draft-n-max 4", "--spec-type mtp:p_min=0,n_max=4"),
    (IK, f"{SIMPLE} --spec-ngram-size-m 8", f"{SIMPLE}:ngram_size_m=8"),
]


def on_each(cases):
    """On the fake of each case's era, and on the real binary where there is one."""
    return [pytest.param(era, False, *rest) for era, *rest in cases] + [
        pytest.param(era, True, *rest, marks=pytest.mark.real)
        for era, *rest in cases
        if era in real.ERAS
    ]


@pytest.fixture
def program(era, is_real, tmp_path):
    return Program(real.llama_server(era) if is_real else fake_binary(tmp_path, era=era))


@pytest.mark.parametrize(("era", "is_real", "written", "expected"), on_each(TRANSLATIONS))
def test_the_binary_accepts_the_translation(program, tmp_path, written, expected):
    binary = inspect_binary(program)
    args, notices = translate(read_args(written), binary)
    assert args == read_args(expected) and notices
    assert refusal(program, args.tokens, {}, tmp_path) is None
    assert translate(args, binary) == (args, [])


UNTRANSLATED = [
    (OLD, "-md b --spec-type draft-mtp"),
    (IK, "--spec-type draft-eagle3"),
    *((era, "--no-such-flag 1") for era in (NEW, CURRENT, IK)),
]


@pytest.mark.parametrize(("era", "is_real", "written"), on_each(UNTRANSLATED))
def test_what_has_no_translation_is_left_for_the_binary_to_refuse(program, tmp_path, written):
    args = read_args(written)
    assert translate(args, inspect_binary(program)) == (args, [])
    assert refusal(program, args.tokens, {}, tmp_path)


@pytest.mark.real
@pytest.mark.parametrize("era", real.ERAS)
def test_help_tells_the_eras_apart(monkeypatch, era):
    monkeypatch.setenv("LLAMA_ARG_DRAFT_MAX", "4")  # fatal to a new build, if inherited
    info = inspect_binary(Program(real.llama_server(era)), {"UNCACHED": "1"})
    is_new = era in (NEW, CURRENT)
    assert (info.knows("--draft-max"), info.knows("--spec-draft-n-max")) == (era == OLD, is_new)
    assert ("draft-simple" in info.spec_types, info.trace_level) == (is_new, is_new)
    assert "ngram-simple" in info.spec_types and info.knows("--slot-save-path")
    assert (info.placeholders["--jinja"], info.placeholders["-c"]) == ("", "N")
    assert info.placeholders["--ctx-checkpoints"] == "N"


@pytest.mark.real
@pytest.mark.parametrize("era", real.among(OLD, NEW, CURRENT))
def test_the_tables_of_spellings_and_variables_agree_with_help(era):
    text = ask_binary(Program(real.llama_server(era)), "--help", {})
    entries = re.split(r"\n(?=--?[a-zA-Z])", text)[1:]
    known = variables.VALUED | variables.TWO_WAY | variables.ONE_WAY
    assert len(entries) > 200
    for entry in entries:
        spellings = re.split(", +", re.match(r"[\w.-]+(, +[\w.-]+)*", entry)[0])
        names = {flags.canonical(spelling) for spelling in spellings}
        assert len({name.replace("--no-", "--").removesuffix("-auto") for name in names}) == 1
        for variable in re.findall(r"\(env: (\w+)\)", entry):
            if variable in known:
                assert flags.canonical(known[variable]) in names
            else:
                assert not flags.is_speculative(spellings[0]), variable


@pytest.mark.parametrize(
    ("written", "mode"),
    [
        ("--no-mmap", "none"),
        ("--mlock", "mmap+mlock"),
        ("--mlock --no-mmap", "mlock"),
        ("-dio", "dio"),
        ("-lm none", "none"),
    ],
)
def test_mmap_flags_become_a_load_mode(written, mode):
    args, _ = translate(read_args(written), BinaryInfo({"--load-mode": "MODE"}))
    assert args.tokens == ("--load-mode", mode)


def test_a_drafters_header_chooses_its_type(tmp_path):
    binary = BinaryInfo({"-md": "FNAME"}, ("draft-simple", "draft-dflash"))
    write_model(tmp_path / "small.gguf", architecture="dflash", layers=1, layer_mib=1)
    write_model(tmp_path / "dflash.gguf", layers=2, layer_mib=1)
    kinds = [
        translate(read_args(written), binary, tmp_path)[0].spec_types()
        for written in ("-md small.gguf", "-md dflash.gguf", "-md small.gguf --spec-type a-forks")
    ]
    assert kinds == [["draft-dflash"], ["draft-simple"], ["a-forks"]]


@pytest.mark.skipif(os.name == "nt", reason="needs a shell script")
def test_a_binary_that_cannot_start_says_why(tmp_path):
    (path := tmp_path / "llama-server").write_text("#!/bin/sh\necho 'no libcuda.so.1'\nexit 127\n")
    path.chmod(0o755)
    with pytest.raises(DraftgateError, match=r"--help fails: no libcuda\.so\.1"):
        inspect_binary(Program(path))
