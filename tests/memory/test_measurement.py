import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.files.gguf import read_gguf
from draftgate.engine.process.binary import Program, inspect_binary
from draftgate.engine.process.buffers import loaded_models, on_devices
from draftgate.memory import Budget, Footprint, estimate, is_released, measure, stated, usage
from draftgate.memory.caches import CacheShape, kv_by_layer
from draftgate.memory.estimates import PROCESS
from tests.support import real
from tests.support.machines import GIB, LAPTOP, MIB

ARGS = LlamaArgs(["-m", "/models/m.gguf", "--cache-ram", "0"])
CUDA_LOG = """\
load_tensors:        CUDA0 model buffer size =     0.00 MiB
sched_reserve:      CUDA0 compute buffer size =   300.00 MiB
print_info: file size   = 16.00 GiB (4.91 BPW)
load_tensors:   CPU_Mapped model buffer size = 16000.00 MiB
load_tensors:        CUDA0 model buffer size = 15360.00 MiB
llama_context:  CUDA_Host  output buffer size =     4.00 MiB
llama_kv_cache:      CUDA0 KV buffer size =  1000.00 MiB
llama_kv_cache:      CUDA0 KV buffer size =   200.00 MiB
llama_memory_recurrent:      CUDA0 RS buffer size =   100.00 MiB
sched_reserve:      CUDA0 compute buffer size =   300.00 MiB
sched_reserve:      CUDA0 compute buffer size =   300.00 MiB
""".splitlines()
ON_GPU = (15360 + 1000 + 200 + 100 + 300 + 512) * MIB


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


@pytest.mark.parametrize("reply", ["no figure", "another pid", "not supported"])
def test_without_a_figure_by_process_the_log_decides(driver, child, reply):
    processes = {
        "no figure": {child.pid: None},
        "another pid": {os.getpid(): GIB},
        "not supported": pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED),
    }[reply]
    driver.cards += [{"memory": (GIB, GIB)}, {"memory": (GIB, GIB), "processes": processes}]
    footprint = measure(child.pid, CUDA_LOG, ARGS, Footprint({"gpu1": 1}, gpus=("gpu1",)))
    assert footprint.private == {"gpu1": ON_GPU, "host": 68 * MIB}
    assert (list(footprint.shared.values()), footprint.source) == ([GIB], "measured")
    assert list(usage(child.pid)) == ["host"]


def test_the_drivers_figure_replaces_the_logs(driver, child):
    driver.cards += [{"memory": (GIB, GIB)}, {"memory": (GIB, GIB), "processes": {child.pid: GIB}}]
    footprint = measure(child.pid, CUDA_LOG, ARGS, Footprint({}, gpus=("gpu0", "gpu1")))
    assert footprint.private == {"gpu1": GIB, "host": 68 * MIB}
    assert usage(child.pid)["gpu1"] == GIB


def test_on_a_spark_gpu_buffers_are_host_memory(driver, child):
    driver.cards.append({"memory": pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)})
    before = Footprint({}, gpus=("host",))
    assert measure(child.pid, CUDA_LOG, ARGS, before).private == {"host": ON_GPU + 68 * MIB}
    driver.cards[0]["processes"] = {child.pid: GIB}
    assert measure(child.pid, CUDA_LOG, ARGS, before).private == {"host": GIB + 68 * MIB}


def test_what_was_stated_or_learned_the_hard_way_survives_a_measurement(child):
    written = stated(GIB, Footprint({}))
    assert measure(child.pid, CUDA_LOG, ARGS, written) is written
    corrected = Footprint({}, gpus=("gpu0",), floor={"gpu0": 30 * GIB})
    assert measure(child.pid, CUDA_LOG, ARGS, corrected).by_device()["gpu0"] == 30 * GIB


def test_a_silent_log_keeps_the_estimate(child):
    estimated = Footprint({"host": GIB, "gpu0": GIB}, {"m": 5})
    assert measure(child.pid, ["listening"], ARGS, estimated) == estimated


def test_memory_is_released_once_the_process_and_the_driver_have_let_go(driver, child):
    driver.cards.append({"memory": (GIB, GIB)})
    assert not is_released(child.pid)
    child.kill()
    child.wait()
    assert is_released(child.pid)
    assert usage(child.pid) == {}
    driver.cards[0]["processes"] = {child.pid: None}
    assert not is_released(child.pid)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, len(CUDA_LOG)), st.text(max_size=30))))
def test_other_lines_change_nothing(noise):
    lines = list(CUDA_LOG)
    for position, text in noise:
        lines.insert(position, text)
    assert loaded_models(lines) == loaded_models(CUDA_LOG)


@pytest.mark.real
@pytest.mark.parametrize("era", real.ERAS)
def test_a_real_load_is_read_and_its_kv_cache_was_predicted(era):
    flags = {"old": "--no-repack", "ik": "--spec-type draft"}.get(era, "--no-repack -lv 4").split()
    path = real.model("135m-q8")
    tokens = ["-m", str(path), "-md", str(path), "-c", "1024", "-ctk", "q8_0", "-fa", "on", *flags]
    with real.direct_server(*tokens, "-np", "1", era=era) as server:
        lines = server.output().splitlines()
        footprint = measure(server.pid, lines, LlamaArgs(tokens), Footprint({}))
    target, drafter = loaded_models(lines)
    model = read_gguf(path)
    for loaded, key_type in ((target, "q8_0"), (drafter, "q8_0" if era == "ik" else None)):
        predicted = sum(kv_by_layer(model, CacheShape(1024, key_type=key_type)))
        assert loaded.kv.total() == pytest.approx(predicted, rel=0.001)
    assert footprint.shared == {str(path.resolve()): pytest.approx(model.weights, rel=0.001)}


@pytest.mark.real
def test_three_profiles_of_a_small_model_stay_resident_on_an_8_gb_laptop():
    off = ["-m", str(real.model("360m-f32"))]
    profiles = [off, off, [*off, "-md", str(real.model("135m-q8"))]]
    footprints = [estimate(LlamaArgs(tokens), {}, Path(), LAPTOP) for tokens in profiles]
    assert Budget.create("auto", LAPTOP).fits(footprints)


@pytest.mark.real
@pytest.mark.skipif(real.ERA not in ("new", "current"), reason="needs mainline's MTP")
@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("length", [1, 4, 16])
def test_a_hybrids_estimate_is_within_a_tenth_of_its_buffers(length, slots):
    drafting = ["--spec-type", "draft-mtp", "--spec-draft-n-max", str(length)]
    tokens = ["-m", str(real.tiny_model("hybrid-mtp")), "-c", "4096", "-np", str(slots), *drafting]
    tokens += ["--cache-ram", "0", "--no-warmup", "-lv", "4"]
    with real.direct_server(*tokens) as server:
        models = loaded_models(server.output().splitlines())
    info = inspect_binary(Program(real.llama_server()))
    estimated = estimate(LlamaArgs(tokens), {}, Path(), LAPTOP, info).by_device()["host"] - PROCESS
    buffers = sum((model.weights + model.kv + model.scratch()).total() for model in models)
    print(f"length {length}, {slots} slots: {estimated / MIB:.1f} for {buffers / MIB:.1f} MiB")
    assert estimated == pytest.approx(buffers, rel=0.1)


def test_a_tensor_split_counts_on_each_device():
    lines = """\
llama_prepare_model_devices: creating a Meta device for tensor parallelism from 2 devices:
llama_prepare_model_devices: - device 0: CUDA0 (RTX 3090)
llama_prepare_model_devices: - device 1: CUDA1 (RTX 3090)
llama_prepare_model_devices: using device Meta() (Meta()) (unknown id) - 48205 MiB free
load_tensors:       Meta() model buffer size =    27.00 MiB
llama_kv_cache:     Meta() KV buffer size =     1.00 MiB
sched_reserve:     Meta() compute buffer size =    25.00 MiB""".splitlines()
    [model] = loaded_models(lines)
    sizes = on_devices(model.weights + model.kv + model.scratch())
    assert sizes == {"CUDA0": 53 * MIB, "CUDA1": 53 * MIB}
