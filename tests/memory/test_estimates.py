import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.memory import Budget, estimate
from tests.support.gguf_files import Q4_K, write_gguf, write_model
from tests.support.machines import GIB, MIB, RTX_5090, SERVER, SPARK, TWO_CARDS


@pytest.fixture(scope="module")
def need(tmp_path_factory):
    """Footprints of models with 32 layers, each with 128 KiB of KV cache a token."""
    folder = tmp_path_factory.mktemp("models")
    write_model(folder / "8g.gguf")
    write_model(folder / "17g.gguf", layer_mib=544)
    write_model(folder / "70g.gguf", layer_mib=2240)
    write_model(folder / "moe.gguf", layer_mib=64, expert_mib=1024)
    write_model(folder / "long.gguf", keys={"context_length": 2**20})
    write_model(folder / "hybrid.gguf", keys={"full_attention_interval": 4})
    write_model(folder / "swa.gguf", architecture="gpt-oss", keys={"attention.sliding_window": 128})
    write_model(folder / "draft.gguf", layers=4)
    write_gguf(folder / "q4.gguf", {}, [("blk.0.ffn_up.weight", (4096, 4096), Q4_K)])
    (folder / "other.bin").write_bytes(bytes(MIB))

    def need(command, devices=SERVER, env=None):
        return estimate(LlamaArgs(command.split()), env or {}, folder, devices)

    return need


def copies_that_fit(footprint, devices):
    budget = Budget.create("auto", devices)
    return max(count for count in range(1, 50) if budget.fits([footprint] * count))


def test_two_copies_of_a_17_gb_model_do_not_fit_a_5090(need):
    assert copies_that_fit(need("-m 17g.gguf -c 8192", RTX_5090), RTX_5090) == 1
    assert copies_that_fit(need("-m 8g.gguf -c 8192", RTX_5090), RTX_5090) == 3


def test_a_spark_copies_weights_for_each_process_and_a_cpu_maps_them_once(need):
    assert copies_that_fit(need("-m 70g.gguf -c 8192 -cram 0", SPARK), SPARK) == 1
    assert copies_that_fit(need("-m 70g.gguf -c 8192 -cram 0 -ngl 0", SPARK), SPARK) > 20
    assert copies_that_fit(need("-m 70g.gguf -c 8192 -ngl 0 --no-mmap", SPARK), SPARK) == 1


def test_fit_takes_the_whole_gpu_when_the_context_is_unset(need):
    assert need("-m long.gguf", RTX_5090).private["gpu0"] == 31 * GIB
    assert need("-m long.gguf --fit off", RTX_5090).private["gpu0"] > 128 * GIB
    assert copies_that_fit(need("-m long.gguf", SPARK), SPARK) == 1


def test_fit_moves_layers_to_the_host_unless_their_number_is_given(need):
    fitted = need("-m 70g.gguf -c 4096", RTX_5090)
    assert (fitted.private["gpu0"], sum(fitted.shared.values()) // GIB) == (31 * GIB, 40)
    assert need("-m 70g.gguf -c 4096 -ngl 99", RTX_5090).private["gpu0"] > 70 * GIB


@pytest.mark.parametrize(
    ("command", "gib"),
    [
        ("-m 8g.gguf -c 16384", 2),
        ("-m 8g.gguf", 4),
        ("-m 8g.gguf -ctk q8_0 -ctv q4_0", 1.625),
        ("-m hybrid.gguf", 1),
        ("-m swa.gguf", 2.0625),
        ("-m swa.gguf --swa-full", 4),
    ],
)
def test_kv_cache(need, command, gib):
    offloaded, kept = (need(command + more, RTX_5090).private["gpu0"] for more in ("", " -nkvo"))
    assert offloaded - kept == gib * GIB


@pytest.mark.parametrize(
    ("command", "mib"),
    [
        ("-m 8g.gguf", 8192),
        ("-m 8g.gguf -c 1024", 1024),
        ("-m 8g.gguf --cache-ram 100", 100),
        ("-m 8g.gguf --cache-ram -1", 32768),
        ("-m draft.gguf", 512),
    ],
)
def test_prompt_cache(need, command, mib):
    cached, bare = (need(command + more).private["host"] for more in ("", " --cache-ram 0"))
    assert cached - bare == mib * MIB


@pytest.mark.parametrize(
    ("flags", "env", "gib"),
    [
        ("", {}, {"gpu0": 7, "gpu1": 27}),
        ("-ts 1,1", {}, {"gpu0": 18, "gpu1": 16}),
        ("-sm none -mg 1", {}, {"gpu1": 34}),
        ("-dev CUDA0", {"CUDA_VISIBLE_DEVICES": "1,0"}, {"gpu1": 34}),
        ("-dev none", {}, {}),
        ("-dev CUDA1 -ngl 17", {}, {"gpu1": 17}),
        ("-dev CUDA1 --n-cpu-moe 30", {}, {"gpu1": 4}),
        ("-dev CUDA1 --cpu-moe", {}, {"gpu1": 2}),
        (r"-dev CUDA1 -ot blk\.[0-9]\..*exps=CPU", {}, {"gpu1": 24}),
        ("-dev CUDA1 -md draft.gguf -devd CUDA0", {}, {"gpu0": 1, "gpu1": 34}),
        ("-dev CUDA1 -md draft.gguf -ngld 0", {}, {"gpu1": 34}),
        ("-dev CUDA1 --mmproj 8g.gguf", {}, {"gpu1": 42}),
        ("-dev CUDA1 --mmproj 8g.gguf --no-mmproj-offload", {}, {"gpu1": 34}),
    ],
)
def test_placement(need, flags, env, gib):
    private = need(f"-m moe.gguf -c 256 {flags}", TWO_CARDS, env).private
    assert {name: size // GIB for name, size in private.items() if name != "host"} == gib


def test_repacked_weights_are_not_shared(need):
    assert not need("-m q4.gguf").shared
    assert list(need("-m q4.gguf --no-repack").shared.values()) == [9 * MIB]


def test_files_that_cannot_be_read_give_a_figure_all_the_same(need):
    bare = need("-hf org/model").by_device()["host"]
    assert need("-m missing.gguf").by_device()["host"] == bare > 0
    assert need("-m other.bin").by_device()["host"] == bare + MIB


FLAGS = "-c -np -ub -ngl -ts -mg -dev -ot -cram -fitt -fitc -ctk -md --mmproj -ncmoe -sm"
VALUES = ["0", "-5", "1", "9" * 400, "x", "none", "0,0", "1.5", "(=CPU", "CUDA9", "."]


@settings(derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from(FLAGS.split()), st.sampled_from(VALUES)),
    st.sampled_from([SERVER, SPARK, TWO_CARDS]),
)
@example({"-ot": "a{99999999999}=CPU"}, SERVER)
def test_no_value_breaks_an_estimate(need, flags, devices):
    command = " ".join(f"{flag} {value}" for flag, value in flags.items())
    footprint = need(f"-m 8g.gguf {command}", devices)
    assert sum(footprint.by_device().values()) > 8 * GIB
    assert min(footprint.private.values()) > 0
