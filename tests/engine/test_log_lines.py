"""What a server prints reaches the gateway's log without a request's text."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.engine.process.log_file import LogFile
from draftgate.engine.process.log_lines import LEFT_OUT, of_a_crash, of_serving

SLOT = "0.01.768.125 I slot print_timing: id  3 | task 6 | "
KEPT = [
    f"{SLOT}prompt eval time = 686.2 ms / 127 tokens (5.4 ms per token, 185.0 tokens per second)",
    f"{SLOT}new prompt, n_ctx_slot = 1024, n_keep = 0, task.n_tokens = 151",
    f"{SLOT}draft acceptance = 0.75000 (    6 accepted /     8 generated), mean len =  2.50",
    "      total time =     498.85 ms /    41 tokens",
    "srv    send_error: task id = 27, error: request (2032 tokens) exceeds the available context "
    "size (1024 tokens), try increasing it",
]


@pytest.mark.parametrize("line", KEPT)
def test_figures_are_kept(line):
    assert of_serving(line).split()[-8:] == line.split()[-8:]


@given(st.sampled_from([*KEPT, "", "W ", "0.01.2.3 E srv stop: "]), st.text(max_size=8), st.data())
def test_other_words_never_are(line, gap, data):
    start = line[: data.draw(st.integers(0, len(line)))]
    assert "zebra" not in (of_serving(f"{start}{gap} zebra crossing") or "")


def test_an_unknown_error_shows_only_where_it_came_from():
    line = '0.02.439.227 W srv    operator(): got exception: {"message":"my secret"}'
    assert of_serving(line) == f"W srv operator():{LEFT_OUT}"
    assert of_serving("total time = 4111 1111 1111 1111") is of_serving("4111 1111") is None


def test_a_crash_shows_its_place_in_the_code():
    kept = [
        "/src/ggml/ggml-cuda/ggml-cuda.cu:97: CUDA error",
        "CUDA error: an illegal memory access was encountered",
        "/src/llama-context.cpp:1530: GGML_ASSERT(n_tokens_all <= cparams.n_batch) failed",
        "terminate called after throwing an instance of 'std::runtime_error'",
        "/opt/lib/libggml-base.so.0(ggml_abort+0x152)[0x7f3a1c6f2d42]",
    ]
    others = ["  what():  Failed to parse input at pos 3: my secret", f"my secret {kept[2]}"]
    assert list(filter(None, map(of_a_crash, kept + others))) == kept


def test_the_users_file_gets_whole_lines_of_every_server(tmp_path):
    path = tmp_path / "server.log"
    path.write_text("earlier\n")
    a, b = LogFile(path), LogFile(path)

    async def write():
        for file, output in [
            (a, b"a1\na"),
            (b, b"b"),
            (a, b"2"),
            (b, b"1\nb2\n"),
            (a, b""),
            (b, b""),
        ]:
            await file.write(output)

    asyncio.run(write())
    assert path.read_text() == "earlier\na1\nb1\nb2\na2\n"
