import os
import socket
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from draftgate.config.command import config_from_command
from draftgate.doctor import machine
from draftgate.doctor.machine import Machine
from draftgate.doctor.settings import check_settings
from draftgate.engine.args import config_ini
from tests.support import machines, real
from tests.support.fake_llama import fake_binary
from tests.support.gguf_files import F16, write_gguf, write_model
from tests.support.machines import GIB, MIB

NGRAM = "--spec-type ngram-simple"
TARGET = "-m model.gguf -c 4096"


@pytest.fixture
def new():
    return real.conda_build(9222)


@pytest.fixture(scope="module")
def with_gpu(tmp_path_factory):
    return fake_binary(tmp_path_factory.mktemp("gpu"), "--fake-device", "CUDA0")


@pytest.fixture(autouse=True)
def model(tmp_path):
    """Writes a header with no weights. model.gguf, of 8 GiB, is there already."""

    def model(name, **shape):
        return write_model(tmp_path / name, **shape)

    model("model.gguf")
    return model


@pytest.fixture
def drafter(model):
    return lambda **shape: model("d.gguf", **{"layers": 2, "layer_mib": 16, **shape})


@pytest.mark.real
class TestOnTheRealBinary:
    @pytest.mark.parametrize("build", real.ERAS)
    def test_a_healthy_set_up_gets_no_warning(self, doctor, build):
        target = ["-m", real.model("360m-q8"), "-c", 2048, "--jinja", "-fa", "on"]
        draft = {"args": ["-md", real.model("135m-q8"), "--draft-max", 8]}
        report = doctor(real.llama_server(build), target, draft=draft, ngram=NGRAM)
        assert report.problems == []
        assert "All fit together" in report["memory"]
        assert ("becomes --spec-draft-n-max 8" in report["translated-flag"]) == (
            build in ("new", "current")
        )

    def test_missing_and_damaged_files(self, doctor, new, tmp_path):
        (tmp_path / "page.gguf").write_text("<!DOCTYPE html>")
        report = doctor(
            new, TARGET, a="-md modle.gguf", b="-md page.gguf", c={"llama_server": "x/y"}
        )
        assert report.problems == ["damaged-file", "missing-binary", "missing-file"]
        assert report["missing-file"].startswith("error m@a")
        assert "Did you mean model.gguf?" in report["missing-file"]
        assert "web page" in report["damaged-file"]

    @pytest.mark.parametrize(
        ("args", "code", "says"),
        [
            (f"{NGRAM} --spec-draft-nmax 4", "unknown-flag", "Did you mean --spec-draft-n-max?"),
            ("--spec-type ngram-simpel", "unknown-spec-type", "Did you mean ngram-simple?"),
            (f"{NGRAM} --spec-draft-n-max many", "bad-value", "Write it as --spec-draft-n-max N"),
            (f"{NGRAM} -cmoed true", "bad-value", "invalid argument: true"),
            (f"{NGRAM} -ngld", "bad-value", "-ngld has no value"),
            ("--spec-draft-n-max 4", "no-speculation", "does nothing"),
            ("", "no-speculation", "runs as off does"),
            ("--spec-type draft-simple", "no-drafter", "Add -md"),
            ("--spec-type draft-mtp", "no-drafter", "the model's file has none"),
        ],
    )
    def test_arguments(self, doctor, new, args, code, says):
        report = doctor(new, TARGET, p=args)
        assert report.problems == [code] and says in report[code]

    def test_no_model(self, doctor, new):
        assert doctor(new, "-c 1").problems == ["no-model"]

    def test_checking_arguments_leaves_a_log_file_alone(self, doctor, new, tmp_path):
        (tmp_path / "server.log").write_text("kept")
        assert doctor(new, f"{TARGET} --log-file server.log").problems == []
        assert (tmp_path / "server.log").read_text() == "kept"

    def test_a_type_that_needs_a_newer_build(self, doctor, new, drafter):
        drafter(architecture="dflash")
        report = doctor(new, TARGET, p="-md d.gguf --spec-type draft-dflash")
        assert report.problems == ["unknown-spec-type"]
        assert "newer llama.cpp" in report["unknown-spec-type"]

    @pytest.mark.parametrize(
        ("architecture", "kind"),
        [("dflash", "dflash"), ("dspark", "dspark"), ("eagle3", "eagle3"), ("qwen35_mtp", "mtp")],
    )
    def test_a_special_drafter_with_no_type(self, doctor, new, drafter, architecture, kind):
        drafter(architecture=architecture)
        report = doctor(new, TARGET, p="-md d.gguf")
        assert report.problems == ["missing-spec-type"]
        assert f"Add --spec-type draft-{kind}" in report["missing-spec-type"]

    @pytest.mark.parametrize(
        ("shape", "kind", "says"),
        [
            ({"architecture": "clip"}, "simple", "generates no text"),
            ({}, "eagle3", "Write --spec-type draft-simple"),
            ({"architecture": "eagle3"}, "simple", "Write --spec-type draft-eagle3"),
            ({"architecture": "eagle3", "keys": {"target_hidden_size": 64}}, "eagle3", "64 wide"),
            ({"architecture": "eagle3", "keys": {"target_layers": [2, 61]}}, "eagle3", "layer 61"),
        ],
    )
    def test_an_architecture_that_does_not_suit(self, doctor, new, drafter, shape, kind, says):
        drafter(**shape)
        report = doctor(new, TARGET, p=f"-md d.gguf --spec-type draft-{kind}")
        assert report.problems == ["drafter-architecture"]
        assert says in report["drafter-architecture"]

    @pytest.mark.parametrize(("build", "level"), [(8646, "warning"), (9222, "error")])
    def test_another_vocabulary(self, doctor, drafter, build, level):
        drafter(tokens=2000)
        said = doctor(real.conda_build(build), TARGET, p="-md d.gguf")["drafter-vocabulary"]
        assert said.startswith(level) and "2,000 tokens against 1,000" in said

    def test_a_short_trained_context(self, doctor, new, drafter):
        drafter(keys={"context_length": 4096})
        assert (
            "max_context: 4096" in doctor(new, "-m model.gguf", p="-md d.gguf")["drafter-context"]
        )
        ruled = {"args": "-md d.gguf", "max_context": "4k"}
        assert doctor(new, "-m model.gguf", p=ruled).problems == []
        assert doctor(new, "-m model.gguf -c 8192 -np 2", p="-md d.gguf").problems == []

    @pytest.mark.parametrize(("architecture", "most"), [("dflash", 15), ("dspark", 16)])
    def test_a_draft_longer_than_the_block(self, doctor, new, drafter, architecture, most):
        drafter(architecture=architecture, keys={"block_size": 16})
        fits, over = (
            doctor(new, TARGET, p=f"-md d.gguf --draft-max {n}") for n in (most, most + 1)
        )
        assert not fits["draft-length"]
        assert f"Write --spec-draft-n-max {most}" in over["draft-length"]

    def test_notes_on_a_drafter(self, doctor, new, tmp_path):
        tensors = [("blk.0.a", (64,), 142, 64), ("blk.1.a", (64,), F16)]
        write_gguf(tmp_path / "d.gguf", {"general.architecture": "llama"}, tensors)
        report = doctor(new, TARGET, fork="-md d.gguf", large="-md model.gguf")
        assert report["needs-fork"].startswith("note m@fork:")
        assert report["large-drafter"].startswith("note m@large:")

    def test_profiles_that_differ_in_more_than_speculation(self, doctor, new):
        report = doctor(new, TARGET, a=f"{NGRAM} --n-cpu-moe 13", b={"env": {"TOKEN": "secret"}})
        assert report.problems == ["profiles-differ"]
        assert "a has --n-cpu-moe 13; b has the variable TOKEN." in report["profiles-differ"]

    @pytest.mark.parametrize(
        ("shared", "own", "says"),
        [
            ("", "-ctk q8_0 -np 2", "agree on --cache-type-k, --parallel"),
            ("--no-slots", "", "--no-slots prevents"),
            ("--no-cache-prompt -np 1", "", "--no-cache-prompt prevents"),
        ],
    )
    def test_flags_that_prevent_hand_off(self, doctor, new, shared, own, says):
        args = {"args": f"{TARGET} {shared}", "p": f"{NGRAM} {own}"}
        assert says in doctor(new, **args)["handoff-blocked"]
        assert not doctor(new, **args, top={"handoff": False})["handoff-blocked"]

    def test_models_whose_hand_off_is_doubtful(self, doctor, new, model):
        model("model.gguf", keys={"attention.sliding_window": 512})
        report = doctor(new, f"{TARGET} --mmproj model.gguf", p=NGRAM)
        assert report.problems == []
        assert "sliding-window" in report["handoff-doubtful"]
        assert "--mmproj" in report["handoff-doubtful"]

    @pytest.mark.parametrize(
        ("devices", "args", "says"),
        [
            (machines.SERVER, "-ngl 99", "warning m@off: -ngl 99 asks for a GPU"),
            (machines.RTX_5090, "", "warning m@off: This llama-server does not see the RTX"),
            (machines.RTX_5090, "-ngl 0", "note m@off: Its flags keep the model on the CPU"),
        ],
    )
    def test_a_cpu_build_leaves_the_gpu_unused(self, doctor, new, devices, args, says):
        assert doctor(new, f"{TARGET} {args}", machine=devices)["gpu-unused"].startswith(says)


@pytest.mark.skipif(os.name == "nt", reason="needs a shell script")
def test_a_binary_that_cannot_run_or_start_cuda(doctor, tmp_path):
    (binary := tmp_path / "server").write_text("#!/bin/sh\necho no libcuda.so.1; exit 127")
    binary.chmod(0o755)
    assert "no libcuda.so.1" in doctor(binary, TARGET)["broken-binary"]
    binary.write_text("#!/bin/sh\necho 'failed to initialize CUDA: old driver\n--list-devices'")
    assert "old driver" in doctor(binary, TARGET, machine=machines.RTX_5090)["gpu-unused"]


def test_a_hidden_gpu(doctor, tmp_path):
    off = {"env": {"CUDA_VISIBLE_DEVICES": "1"}}
    report = doctor(fake_binary(tmp_path), TARGET, machine=machines.RTX_5090, off=off)
    assert "CUDA_VISIBLE_DEVICES hides every GPU" in report["gpu-unused"]


def test_what_fits_together(doctor, with_gpu, model):
    args = {"args": f"{TARGET} -ngl 99", "p": NGRAM, "machine": machines.RTX_5090}
    assert "All fit together" in doctor(with_gpu, **args)["memory"]
    model("model.gguf", layer_mib=544)  # 17 GiB
    report = doctor(with_gpu, **args)
    assert report.problems == [] and "take turns: m@p, then m@off" in report["memory"]
    assert (
        "the budget there is 16.0 GiB"
        in doctor(with_gpu, **args, top={"memory": "16G"})["too-large"]
    )
    assert "names gpu3" in doctor(with_gpu, **args, top={"memory": {"gpu3": "1G"}})["config"]
    model("model.gguf", layer_mib=1280)
    assert "of gpu0, which has 32.0 GiB" in doctor(with_gpu, **args)["too-large"]


def test_a_full_gpu_and_the_windows_spill(doctor, with_gpu):
    def problems(free, is_windows):
        card = replace(machines.card(0, 32), free=int(free * GIB))
        box = Machine(replace(machines.RTX_5090, gpus=(card,)), is_windows=is_windows)
        return doctor(with_gpu, f"{TARGET} -ngl 99", machine=box, off={"memory": "10G"}).problems

    assert problems(4, False) == ["gpu-full"]
    assert problems(10.5, False) == problems(20, True) == []
    assert problems(10.5, True) == ["windows-spill"]


def test_the_bandwidth_ceiling(doctor, with_gpu, model):
    model("model.gguf", layers=80, layer_mib=834)  # 70 GB
    said = doctor(with_gpu, TARGET, machine=machines.SPARK)["bandwidth"]
    assert "reads 70 GB" in said and "273 GB/s, decoding cannot pass 3.9 tok/s" in said
    assert "Pass --bandwidth" in doctor(with_gpu, TARGET)["bandwidth"]
    experts = {"expert_count": 128, "expert_used_count": 8}
    model("model.gguf", layers=10, layer_mib=50, expert_mib=1600, keys=experts)
    said = doctor(with_gpu, TARGET, machine=Machine(machines.SERVER, bandwidth=100))["bandwidth"]
    assert "reads 1.58 GB" in said and "cannot pass 63.2 tok/s" in said


@pytest.mark.parametrize(("pages_out", "problems"), [(0, []), (50 * MIB, ["swapping"])])
def test_swapping_is_told_from_swap_that_is_merely_used(
    doctor, with_gpu, monkeypatch, pages_out, problems
):
    samples = iter(SimpleNamespace(used=GIB, sin=0, sout=GIB + n) for n in (0, pages_out))
    monkeypatch.setattr(psutil, "swap_memory", lambda: next(samples))
    monkeypatch.setattr(machine, "SWAP_SAMPLE_SECONDS", 0.01)
    box = replace(machine.read_machine(), devices=machines.SERVER)
    assert doctor(with_gpu, TARGET, machine=box).problems == problems


def test_the_gateways_own_settings(doctor, with_gpu, tmp_path, monkeypatch):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(config_ini, "SYSTEM_CONFIG", tmp_path / "model.gguf")
    top = {"listen": "0.0.0.0:1", "allow_anonymous": True, "state_dir": "model.gguf/state"}
    report = doctor(with_gpu, f"{TARGET} --port 1", top=top)
    assert report.problems == ["llama-config", "no-key", "state-dir"]
    assert len(report["llama-config"].splitlines()) == 2
    assert "--port is ignored" in report["notice"]


def test_a_warning_that_serving_would_log(tmp_path):
    command = [str(fake_binary(tmp_path)), "-m", "model.gguf", "--cors-origins", "*"]
    found = list(check_settings(config_from_command(command, {}, tmp_path)[0]))
    assert [f.level for f in found if f.cause.startswith("--cors-origins *")] == ["warning"]


def test_a_head_and_a_drafter_that_the_command_leaves_unused(doctor, model, drafter, tmp_path):
    binary = fake_binary(tmp_path)
    model("model.gguf", head=True)
    drafter()
    said = doctor(binary, TARGET, ngram=NGRAM)["unused-drafter"]
    assert "an MTP head that no profile uses" in said
    assert "d.gguf is a plain draft model that no profile uses" in said
    assert "--spec-type draft-mtp" in said
    used = doctor(binary, TARGET, head="--spec-type draft-mtp", file="-md d.gguf")
    assert used["unused-drafter"] == ""


def test_a_driver_too_old_for_the_image_is_told_which_image_to_use(doctor, with_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VERSION", "13.3.0")
    old, new = (Machine(machines.RTX_5090, cuda=cuda) for cuda in ((13, 0), (13, 3)))
    said = doctor(with_gpu, TARGET, machine=old, ngram=NGRAM)["old-driver"]
    assert said.startswith("warning") and "llama.cpp:server-cuda." in said
    assert not doctor(with_gpu, TARGET, machine=new, ngram=NGRAM)["old-driver"]


def test_an_rpc_server_that_is_down_is_named_though_a_variable_names_it(doctor, with_gpu):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        peer = f"127.0.0.1:{closed.getsockname()[1]}"
        report = doctor(with_gpu, TARGET, far={"args": NGRAM, "env": {"LLAMA_ARG_RPC": peer}})
    assert peer in report["rpc-down"] and "no authentication" in report["rpc"]
