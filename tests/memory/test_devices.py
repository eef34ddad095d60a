from types import SimpleNamespace

import psutil
import pynvml
import pytest
from pynvml import NVMLError

from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.process.binary import BinaryInfo, Program
from draftgate.memory import (
    Budget,
    Devices,
    Footprint,
    device_fingerprint,
    read_devices,
    with_listed,
)
from draftgate.memory.host import read_host
from tests.support.machines import GIB, MIB, SERVER, TWO_CARDS

NOT_SUPPORTED = NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def test_this_machine_is_read_through_the_real_libraries():
    devices = read_devices()
    assert 0 < devices.host_free <= devices.host_total <= psutil.virtual_memory().total


def test_each_gpu_is_budgeted_by_what_is_free(driver):
    driver.cards += [{"memory": (32 * GIB, 30 * GIB)}, {"memory": (24 * GIB, GIB), "name": b"Old"}]
    devices = read_devices()
    limits = Budget.create("auto", devices).limits
    assert [gpu.model for gpu in devices.gpus] == ["RTX 5090", "Old"]
    assert (limits["gpu0"], limits["gpu1"], driver.open) == (30 * GIB - 256 * MIB, 768 * MIB, 0)


@pytest.mark.parametrize("memory", [NOT_SUPPORTED, (0, 0)])
def test_a_gpu_with_no_memory_of_its_own_draws_on_the_host(driver, memory):
    driver.cards.append({"memory": memory, "name": "GB10"})
    devices = read_devices()
    assert [(gpu.model, gpu.total) for gpu in devices.gpus] == [("GB10", None)]
    assert list(Budget.create("auto", devices).limits) == ["host"]


@pytest.mark.parametrize(
    "code", ["LIBRARY_NOT_FOUND", "DRIVER_NOT_LOADED", "NO_PERMISSION", "LIB_RM_VERSION_MISMATCH"]
)
def test_no_working_driver_means_no_gpus(driver, code):
    driver.cards.append({"memory": (GIB, GIB)})
    driver.init = NVMLError(getattr(pynvml, f"NVML_ERROR_{code}"))
    assert (read_devices().gpus, driver.open) == ((), 0)


@pytest.mark.parametrize("code", ["GPU_IS_LOST", "NO_PERMISSION", "INSUFFICIENT_POWER", "UNKNOWN"])
def test_a_failing_gpu_is_left_out_and_the_others_keep_their_numbers(driver, code):
    error = NVMLError(getattr(pynvml, f"NVML_ERROR_{code}"))
    driver.cards += [error, {"memory": error}, {"memory": (GIB, GIB), "name": error, "uuid": error}]
    assert [gpu.name for gpu in read_devices().gpus] == ["gpu2"]


@pytest.mark.parametrize(
    ("listed", "indexes"),
    [
        ("1", [1]),
        ("1, 0", [1, 0]),
        ("", []),
        ("-1", []),
        ("0,7,1", [0]),
        ("GPU-11", [1]),
        ("GPU-", []),
    ],
)
def test_cuda_visible_devices(listed, indexes, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [gpu.index for gpu in TWO_CARDS.visible({"CUDA_VISIBLE_DEVICES": listed})] == indexes
    assert [gpu.index for gpu in TWO_CARDS.visible({})] == [0]


def test_the_fingerprint_follows_the_hardware_and_not_the_free_memory():
    busier = Devices(TWO_CARDS.host_total, 1, TWO_CARDS.gpus)
    assert device_fingerprint(TWO_CARDS, {}) == device_fingerprint(busier, {})
    prints = {device_fingerprint(TWO_CARDS, {"CUDA_VISIBLE_DEVICES": v}) for v in ("0", "1", "")}
    assert len(prints) == 3


V2 = {
    "memory.max": 8 * GIB,
    "memory.current": 5 * GIB,
    "memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
}
V1 = {
    "memory.limit_in_bytes": 8 * GIB,
    "memory.usage_in_bytes": 5 * GIB,
    "memory.stat": f"inactive_file 5\ntotal_active_file {GIB}\ntotal_inactive_file {2 * GIB}\n",
}


@pytest.mark.parametrize(
    ("groups", "folders", "expected"),
    [
        ("0::/\n", {"": V2}, (8, 6)),
        (
            "0::/a.slice/b.service\n",
            {"a.slice": V2, "a.slice/b.service": {"memory.max": "max"}},
            (8, 6),
        ),
        ("0::/\n", {"": V2 | {"memory.high": 4 * GIB}}, (4, 2)),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/\n", {"memory": V1}, (8, 6)),
        ("4:memory:/\n", {"memory": V1 | {"memory.limit_in_bytes": 2**63 - 4096}}, (64, 40)),
        (None, {}, (64, 40)),  # macOS and Windows
    ],
)
def test_a_containers_limit_is_honoured(tmp_path, monkeypatch, groups, folders, expected):
    machine = SimpleNamespace(total=64 * GIB, available=40 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    if groups:
        (tmp_path / "proc/self").mkdir(parents=True)
        (tmp_path / "proc/self/cgroup").write_text(groups)
    for name, files in folders.items():
        (folder := tmp_path / "sys/fs/cgroup" / name).mkdir(parents=True)
        for file, content in files.items():
            (folder / file).write_text(f"{content}\n")
    assert read_host(tmp_path) == tuple(size * GIB for size in expected)


def listing(folder, *lines):
    """A launch of a binary that lists these devices."""
    binary = folder / "llama-server"
    binary.write_text("\n".join(["#!/bin/sh", "cat <<END", "Available devices:", *lines, "END\n"]))
    binary.chmod(0o755)
    return Launch(Program(binary), LlamaArgs(), {}, folder, BinaryInfo({"--list-devices": ""}))


def test_gpus_are_numbered_as_cuda_does_and_picked_by_uuid(tmp_path):
    fastest_first = listing(
        tmp_path,
        "  CUDA0: RTX 6000 (98304 MiB, 98000 MiB free)",
        "  CUDA1: RTX 4090 (24576 MiB, 24000 MiB free)",
    )
    devices = with_listed(TWO_CARDS, [fastest_first])
    picks = {"0": ["gpu1"], "1,0": ["gpu0", "gpu1"], "GPU-00": ["gpu0"], "GPU-11ab,7,1": ["gpu1"]}
    for written, names in picks.items():
        assert [gpu.name for gpu in devices.visible({"CUDA_VISIBLE_DEVICES": written})] == names


@pytest.mark.parametrize(
    ("line", "is_integrated"),
    [
        ("ROCm0: AMD Radeon RX 7900 XTX", False),
        ("Vulkan0: Intel(R) Arc(tm) A770 Graphics (DG2)", False),
        ("Vulkan0: Radeon 8060S Graphics (RADV GFX1151)", True),
        ("MTL0: Apple M4 Max", True),
    ],
)
def test_a_gpu_that_only_the_binary_lists_has_a_budget(tmp_path, line, is_integrated):
    lines = (f"  {line} (16384 MiB, 16000 MiB free)", "  BLAS: MKL (0 MiB, 0 MiB free)")
    budget = Budget.create({"host": 10 * GIB}, with_listed(SERVER, [listing(tmp_path, *lines)]))
    assert budget.limits == {"host": 10 * GIB, "gpu0": (16000 - 256) * MIB}
    assert bool(budget.excess([Footprint({"gpu0": 12 * GIB})])) is is_integrated


def test_an_rpc_server_takes_one_process_however_much_room_it_has():
    one, other = (Footprint({f"rpc:{peer}": MIB}, peers=(peer,)) for peer in ("a:1", "b:1"))
    budget = Budget.create("auto", SERVER)
    assert budget.fits([one, other]) and not budget.fits([one, one])
