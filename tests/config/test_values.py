import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.config import values
from draftgate.config.fields import read_args
from draftgate.config.values import Address


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (values.parse_size, "24GiB", 24 * 2**30),
        (values.parse_size, "24 gb", 24 * 10**9),
        (values.parse_size, "512M", 2**29),
        (values.parse_size, "1.5G", 3 * 2**29),
        (values.parse_context, "4K", 4096),
        (values.parse_context, "131,072", 131072),
        (values.parse_seconds, "5m", 300),
        (values.parse_seconds, "0.5", 0.5),
        (values.parse_seconds, "250ms", 0.25),
        (values.parse_seconds, "1h30m", 5400),
        (values.parse_seconds, "2 hours", 7200),
        (values.parse_address, "9000", Address("127.0.0.1", 9000)),
        (values.parse_address, "[::1]:80", Address("::1", 80)),
        (values.parse_address, "http://LocalHost:0/", Address("localhost", 0)),
    ],
)
def test_values(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (values.parse_size, ["", "-1", "1,5 GB", "1,500 GB", "24 XB", "nan", True, "9" * 400, "_"]),
        (values.parse_context, ["0", "4.096", "4kb"]),
        (values.parse_seconds, ["5 months", float("inf"), "1h30"]),
        (values.parse_address, [":8080", "box", "::1:80", "a b:1", "box:65536", "0:80"]),
    ],
)
def test_ambiguous_values_are_refused(parse, texts):
    for text in texts:
        with pytest.raises(ValueError, match="expected"):
            parse(text)


def test_only_true_loopback_counts():
    hosts = ["127.0.0.2", "::1", "localhost", "0.0.0.0", "::", "localhost.example.com"]
    assert [Address(host).is_loopback for host in hosts] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("written", "tokens"),
    [
        (r"-m C:\new\a.gguf", ["-m", r"C:\new\a.gguf"]),
        (r'-m "\\nas\My Models\a.gguf"', ["-m", r"\\nas\My Models\a.gguf"]),
        (r"--path C:\ui\ -c 1", ["--path", "C:\\ui\\", "-c", "1"]),
        (r'--path "C:\my ui\" -c 1', ["--path", "C:\\my ui\\", "-c", "1"]),
        (r"-m my\ big\ model.gguf", ["-m", "my big model.gguf"]),
        ("-m a \\\n -c 1 \\ -v # why\n-n -1", ["-m", "a", "-c", "1", "-v", "-n", "-1"]),
        (r'-j "{\"a\": 1}" -r ""', ["-j", '{"a": 1}', "-r", ""]),
        ("–ctx-size=4 —ngl 9 –fit on", ["--ctx-size", "4", "-ngl", "9", "--fit", "on"]),
        (["-m", "a b", "-c 4", "-r", "-x y"], ["-m", "a b", "-c", "4", "-r", "-x y"]),
    ],
)
def test_args_as_people_write_them(written, tokens):
    assert list(read_args(written).tokens) == tokens


@given(st.lists(st.text("ab \n\\\"'`^#$=é", max_size=8)))
def test_posix_quoting_round_trips(words):
    assert values.split_arguments(shlex.join(words)) == words
