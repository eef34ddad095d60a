import pytest

from draftgate.config.fields import read_args
from draftgate.engine.args.llama_args import LlamaArgs


def test_any_spelling_names_a_flag_and_the_last_value_wins():
    args = read_args("-c 1 --ctx_size 2 --np 3 -n -1 -ngl all")
    assert (args.values("--ctx-size"), args.value("-c")) == (["1", "2"], "2")
    assert [args.integer(flag) for flag in ("-np", "--predict", "-ngl", "-b")] == [
        3,
        -1,
        None,
        None,
    ]
    assert args.without("-c", "--parallel").tokens == ("-n", "-1", "-ngl", "all")


def test_a_default_never_overrides_the_user():
    args = read_args("-c 1 -kvu -no-kvu")
    assert args.with_default("--ctx-size", "2").with_default("--kv-unified") == args
    assert args.with_default("-np", "1").tokens[-2:] == ("-np", "1")
    assert [args.switch(flag) for flag in ("-kvu", "--no-kv-unified", "--mmap")] == [
        False,
        True,
        None,
    ]


def test_speculative_flags_part_from_the_rest():
    plain = "-m a --special -mm p --chat-template draft"
    speculative = "-md b -ngld 9 -ctkd q8_0 --spec-ngram-mod-n-max 4 --draft 3 -lcs c"
    args = read_args(f"{speculative} {plain}")
    assert (args.speculative(), args.non_speculative()) == (
        read_args(speculative),
        read_args(plain),
    )


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ("-md b", True),
        ("-hfd a/b", True),
        ("--spec-default", True),
        ("--spec-type ngram-mod --spec-type none", True),
        ("--spec-type none --draft-max 4", False),
    ],
)
def test_what_drafts(text, drafts):
    assert read_args(text).drafts() is drafts


def test_files():
    args = read_args(r"-m x -m a -md b --lora c,d --lora-scaled C:\e:0.5 --lora-scaled C:\f 1")
    assert args.files() == ["a", "b", "c", "d", r"C:\e", r"C:\f"]
    assert read_args("-m to-download -mu http://box/a").files() == []


def test_equal_settings_have_equal_dicts():
    one, other = (
        read_args("-c 1 --mmap --no-mmap --lora a"),
        read_args("--lora a --no-mmap --ctx-size 1"),
    )
    assert one.as_dict() == other.as_dict() != (other + read_args("--lora a")).as_dict()
    assert len({one, other, LlamaArgs(one.tokens)}) == 2


def test_a_key_that_looks_like_a_flag_is_still_a_key():
    args = LlamaArgs(["--api-key", "-secret", "-c", "1"])
    assert (args.value("--api-key"), str(args)) == ("-secret", "--api-key '***' -c 1")
