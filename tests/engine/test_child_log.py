import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftgate.engine.process.child_log import LINE_LENGTH, PROMPT_SIZES, STARTUP_LINES, ChildLog


def log_of(*lines):
    log = ChildLog()
    log.feed("\n".join(lines).encode() + b"\n")
    return log


@pytest.mark.parametrize(
    ("cause", "out_of_memory"),
    [
        ("ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory", True),
        ("llama_model_load: error loading model: unknown model architecture: 'dspark'", False),
        ("gguf_init: tensor 'blk.0' has offset 10, expected 12", False),
        ("error: invalid argument: --nope", False),
    ],
)
def test_the_cause_is_the_line_above_the_closing_ones(cause, out_of_memory):
    closing = ("srv load_model: failed to load draft model", "exiting due to model loading error")
    log = log_of("load: starting", f"0.00.340.989 E {cause}", *closing)
    assert (log.cause(), log.out_of_memory) == (cause, out_of_memory)


def test_a_log_that_was_cut_short_does_not_blame_its_last_line():
    binding = "srv start: binding port with default address family"
    cause = "llama_model_load: error loading model: failed to load model from absent.gguf"
    lines = [binding, cause, "cleaning up before exit...", "exiting due to model loading error"]
    assert ChildLog().cause() is None
    assert log_of(binding).cause() == f'its log names no cause, and ends with "{binding}"'
    assert [log_of(*lines[:kept]).cause() for kept in (2, 3, 4)] == [cause] * 3


def test_after_the_load_no_line_is_quoted_whole():
    log = log_of("loaded")
    log.end_startup()
    log.feed(
        b"error: cannot parse 'my secret'\n/src/server.cpp:29: GGML_ASSERT(my secret) failed\n"
    )
    assert "server.cpp:29" in log.cause() and "secret" not in log.cause()
    assert log.startup == ["loaded"]


def test_what_only_the_log_tells():
    log = log_of(
        "ggml_cuda_init: failed to initialize CUDA: no device",
        "sched_reserve: Flash Attention was auto, set to disabled",
        "llama_memory_recurrent: size = 149.62 MiB",
    )
    assert "CPU" in log.warning() and log.flash_attention() == "off"
    assert log.needs_checkpoints()
    plain = log_of("load_tensors: offloaded 41/41 layers to GPU")
    assert not (plain.warning() or plain.needs_checkpoints())


def test_endless_output_is_bounded():
    log = log_of(*["x" * 1000] * (STARTUP_LINES + 50))
    assert len(log.startup) == STARTUP_LINES and log.cause().count("x") == LINE_LENGTH


@given(st.binary(max_size=300), st.integers(0, 300))
def test_where_the_output_is_cut_makes_no_difference(output, cut):
    whole, parts = ChildLog(), ChildLog()
    whole.feed(output)
    parts.feed(output[:cut])
    parts.feed(output[cut:])
    assert (parts.startup, parts.cause()) == (whole.startup, whole.cause())


def test_a_refused_argument_is_found_above_a_long_help():
    log = ChildLog()
    log.feed(b"error: unknown argument: --nope\n" + b"  --flag N   what it does\n" * 900)
    assert log.cause() == "error: unknown argument: --nope"


@given(st.lists(st.tuples(st.integers(1, 10**6), st.integers(0, 10**5)), max_size=50), st.data())
def test_the_sizes_of_cached_prompts_are_read_wherever_the_output_is_cut(prompts, data):
    discarded = data.draw(st.sampled_from(["", "       0 discarded,"]))
    line = "srv update:    - prompt 0x5c0: {:7} tokens,{} checkpoints:  2, {:9.3f} MiB\n"
    output = "".join(line.format(tokens, discarded, mib) for tokens, mib in prompts).encode()
    log, cut = ChildLog(), data.draw(st.integers(0, len(output)))
    log.feed(output[:cut])
    log.feed(output[cut:])
    assert len(log.cached_prompts) <= PROMPT_SIZES
    latest = {tokens: mib * 2**20 for tokens, mib in prompts[-PROMPT_SIZES:]}
    assert latest.items() <= log.cached_prompts.items()
