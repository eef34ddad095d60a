"""Commands that work without draftgate work with it."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from draftgate.config.command import config_from_command
from draftgate.config.fields import read_args
from draftgate.config.files import find_program
from draftgate.config.load import load_config
from draftgate.doctor.examination import examine
from draftgate.doctor.findings import Level
from draftgate.doctor.machine import Machine
from draftgate.engine.args.translation import translate
from draftgate.engine.process.binary import Program, inspect_binary
from draftgate.errors import DraftgateError
from draftgate.importing.conversion import import_config
from draftgate.memory import estimate
from tests.support import gateway, machines, real
from tests.support.fake_llama import answer, fake_binary, fake_model, launches
from tests.support.gguf_files import F16, write_gguf, write_model
from tests.support.scenes import text_of


def problems(*command, cwd, **environ):
    config, _ = config_from_command(list(map(str, command)), environ, cwd)
    findings = examine(config, Machine(machines.SERVER))
    return [f"{found.code}: {found.cause}" for found in findings if found.level is not Level.NOTE]


def imported(text, cwd, path=""):
    written, notices = import_config([("pasted", text)], {"PATH": str(path)}, cwd)
    (cwd / "draftgate.yaml").write_text(written)
    return load_config(cwd / "draftgate.yaml", environ={}), " ".join(notices)


def cached(folder, repository, *names):
    """The files of a repository in Hugging Face's cache, not yet written."""
    home = folder / f"models--{repository.replace('/', '--')}"
    (home / "refs").mkdir(parents=True)
    (home / "refs" / "main").write_text("a" * 40)
    (home / "snapshots" / ("a" * 40)).mkdir(parents=True)
    return [home / "snapshots" / ("a" * 40) / name for name in names]


@pytest.fixture
def llama(tmp_path):
    (folder := tmp_path / "my builds").mkdir()
    return fake_binary(folder, era="current", subcommand=True)


def test_llama_serve_in_run_doctor_and_tune(tmp_path, llama):
    command = [llama, "serve", "-m", write_model(tmp_path / "m.gguf", layers=1, layer_mib=1)]
    with gateway.run(tmp_path, *command) as served:
        assert text_of(served.chat("Hi")) == answer()
    assert not problems(*command, cwd=tmp_path)
    tune = [sys.executable, "-m", "draftgate", "tune", "--json", "--depth", "1k", "--runs", "1"]
    report = subprocess.run([*tune, *command], capture_output=True, check=True, timeout=200).stdout
    assert f"{llama}' serve -m" in json.dumps(json.loads(report))


def test_llama_server_names_a_command_or_a_path_with_spaces(tmp_path, llama):
    for written in (f"{llama} serve", f'"{llama}" serve', "llama serve"):
        assert find_program(written, tmp_path, str(llama.parent)) == Program(llama, ("serve",))
    assert find_program(str(llama), tmp_path) == Program(llama)
    with pytest.raises(DraftgateError, match=r"Write `.*llama serve`"):
        inspect_binary(Program(llama))
    with pytest.raises(DraftgateError, match="the binary lama is not on PATH"):
        find_program("lama serve", tmp_path)


@pytest.mark.parametrize(
    "start", ["llama serve", "nohup llama server", "docker run llama.cpp llama serve"]
)
def test_llama_serve_in_import(tmp_path, start):
    config, _ = imported(f"{start} -m a.gguf --spec-type draft-mtp --port 8100", tmp_path)
    assert (config.listen.port, *config.models["a.gguf"].profiles) == (8100, "mtp", "off")
    assert config.llama_server == (
        "llama-server" if "docker" in start else start.removeprefix("nohup ")
    )


@pytest.mark.parametrize(
    ("flags", "environ", "listen", "said"),
    [
        ("-m a", {}, "127.0.0.1:9931", "9931, the default of this llama-server"),
        ("-m a --host ::1", {}, "[::1]:9931", "9931"),
        (
            "--gpt-oss-20b-default",
            {},
            "127.0.0.1:8013",
            "8013, the default of --gpt-oss-20b-default",
        ),
        ("--fim-qwen-3b-default --port 7", {}, "127.0.0.1:7", None),
        ("-m a", {"DRAFTGATE_LISTEN": "7"}, "127.0.0.1:7", None),
    ],
)
def test_with_no_port_it_listens_where_the_bare_server_would(
    tmp_path, flags, environ, listen, said
):
    binary = fake_binary(tmp_path, "--fake-usual-port", 9931, era="current")
    config, notices = config_from_command([str(binary), *flags.split()], environ, tmp_path)
    ports = [notice for notice in notices if "--port" in notice]
    assert str(config.listen) == listen and (said in ports[0] if said else not ports)


def test_import_asks_only_the_binary_on_path_for_its_port(tmp_path):
    binary = fake_binary(tmp_path, "--fake-usual-port", 9931, era="current")
    assert imported("llama-server -m a.gguf", tmp_path, binary.parent)[0].listen.port == 9931
    config, notices = imported(f"{binary} -m a.gguf", tmp_path)
    assert config.listen.port == 8080 and "cannot be asked" in notices
    assert "listen: '127.0.0.1:8080'" in (tmp_path / "draftgate.yaml").read_text()
    assert imported("docker run -p 127.0.0.1:81:9931 llama.cpp -m a", tmp_path)[0].listen.port == 81


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
def test_a_list_of_hosts_is_listened_on(tmp_path):
    command = [fake_binary(tmp_path), "-m", fake_model(tmp_path), "--host", "127.0.0.2,127.0.0.1"]
    with gateway.run(tmp_path, *command) as served:
        second = served.url.replace("0.0.1", "0.0.2")
        assert httpx.get(f"{second}/health", trust_env=False).status_code == 200
    config, _ = config_from_command(["x", "-m", "a", "--host", "::1,10.0.0.9"], {}, tmp_path)
    assert config.allow_anonymous and not config.listen.is_loopback
    assert imported("llama-server -m a --host ::1,10.0.0.9", tmp_path)[0].listen == config.listen


def with_a_head(path):
    names = ["blk.0.attn_q.weight", "blk.1.attn_q.weight", "blk.2.nextn.eh_proj.weight"]
    return write_gguf(path, {"general.architecture": "qwen35"}, [(n, (32,), F16) for n in names])


@pytest.mark.parametrize(
    ("era", "flags", "kinds"),
    [
        ("current", "-md whole.gguf", ["draft-mtp"]),
        ("new", "-md whole.gguf", ["draft-simple"]),
        ("current", "-hfd u/unfetched", []),
        ("current", "-hfd u/companion", ["draft-mtp"]),
        ("current", "-hfd u/companion --spec-type ngram-mod", ["ngram-mod", "draft-mtp"]),
        ("current", "-hfd u/plain", ["draft-simple"]),
        ("current", "-hf u/plain:Q8_0 -hfd u/plain", []),
        ("new", "-hfd u/companion", ["draft-simple"]),
    ],
)
def test_the_drafter_is_the_one_that_the_bare_server_would_load(tmp_path, era, flags, kinds):
    with_a_head(tmp_path / "whole.gguf")
    files = cached(tmp_path, "u/companion", "a-Q8_0.gguf", "mtp-a.gguf")
    for path in files + cached(tmp_path, "u/plain", "a-Q8_0.gguf"):
        write_model(path, layers=2, layer_mib=1)
    info = inspect_binary(Program(fake_binary(tmp_path, era=era)))
    args, _ = translate(read_args(flags), info, tmp_path, {"LLAMA_CACHE": str(tmp_path)})
    assert args.spec_types() == kinds and args.drafts()


def test_a_flag_with_underscores_is_translated_and_checked_like_any_other(tmp_path):
    binary = fake_binary(tmp_path)
    args, _ = translate(read_args("--flash_attn"), inspect_binary(Program(binary)))
    assert args.value("-fa") == "on"
    model = write_model(tmp_path / "m.gguf", layers=1, layer_mib=1, keys={"context_length": 512})
    found = problems(binary, "-m", model, "--batch_size", cwd=tmp_path)
    assert found == ["bad-value: --batch_size has no value."]


def test_import_leaves_a_repositorys_drafter_to_the_binary(tmp_path):
    config, _ = imported("/opt/llama-server -hf u/r -hfd u/r", tmp_path)
    assert config.args_of("u/r", "draft") == read_args("-hf u/r -hfd u/r")


@pytest.mark.real
@pytest.mark.parametrize("era", real.among("current"))
def test_a_repositorys_own_head_drafts_on_the_real_server(tmp_path, era):
    model, head = cached(tmp_path, "u/r", "tiny-Q8_0.gguf", "mtp-tiny-Q8_0.gguf")
    model.symlink_to(real.tiny_model("hybrid"))
    head.symlink_to(real.tiny_model("hybrid-mtp"))
    server = [real.llama_server(era), "-t", 1, "-c", 512, "--offline", "-hf", "u/r"]
    for drafter in (["-hfd", "u/r"], ["--spec-type", "draft-mtp"], ["-md", head]):
        with gateway.run(tmp_path, *server, *drafter, env={"LLAMA_CACHE": str(tmp_path)}) as served:
            timings = served.chat("Hi", pin=next(iter(served.profiles())), max_tokens=60).json()[
                "timings"
            ]
            assert timings["draft_n_accepted"] > 0 and "draft-simple" not in served.output()


def test_a_drafter_that_comes_with_the_repository_needs_no_file(tmp_path):
    flags = ["-hf", "u/r", "--spec-type", "draft-dflash"]
    assert not problems(fake_binary(tmp_path, era="current"), *flags, cwd=tmp_path)


def test_a_cached_repository_is_estimated_from_its_files(tmp_path):
    names = ("a-Q4_K_M.gguf", "a-Q8_0.gguf", "mtp-a.gguf")
    small, large, head = cached(tmp_path, "u/r", *names)
    for path, mib in ((small, 100), (large, 200), (head, 10)):
        write_model(path, layer_mib=mib)

    def size(flags):
        env = {"LLAMA_CACHE": str(tmp_path)}
        return estimate(read_args(f"{flags} -c 512"), env, tmp_path, machines.RTX_5090).by_device()

    assert size("-hf u/r") == size(f"-m {small}") != size("-hf u/unfetched")
    assert size("-hf u/r:q8_0") == size("-hf u/r -hff a-Q8_0.gguf") == size(f"-m {large}")
    assert size("-hf u/r -hfd u/r") == size(f"-m {small} -md {head}")


@pytest.mark.parametrize(
    ("flags", "shared"), [("-lm mmap", True), ("-lm dio", False), ("-dio", False)]
)
def test_the_load_mode_says_whether_weights_are_shared(tmp_path, flags, shared):
    args = read_args(f"-m {write_model(tmp_path / 'm.gguf', layer_mib=1)} {flags}")
    assert bool(estimate(args, {}, tmp_path, machines.SERVER).shared) == shared


def test_off_is_off_on_a_build_that_drafts_by_default(tmp_path):
    binary = fake_binary(tmp_path, "--fake-drafts-unasked", era="current")
    with gateway.run(tmp_path, binary, "-m", fake_model(tmp_path)) as served:
        assert next(iter(served.profiles())) == "ngram"  # as the command itself runs
        assert served.chat("Hi", pin="ngram").json()["timings"]["draft_n"]
        assert "draft_n" not in served.chat("Hi", pin="off").json()["timings"]
        assert served.profiles()["off"]["error"] is None


def test_an_off_that_drafts_all_the_same_says_so(tmp_path):
    binary = fake_binary(tmp_path, "--spec-type", "ngram-mod")
    with gateway.run(tmp_path, binary, "-m", fake_model(tmp_path)) as served:
        assert "no flag asks" in served.profiles()["off"]["error"]


def test_tools_and_tunnels_are_kept_from_the_backends(tmp_path):
    binary = fake_binary(tmp_path, era="current")
    flags = ["-ag", "--mcp-servers-json", '{"token": "secret"}', "--connect"]
    command = [binary, "-m", write_model(tmp_path / "m.gguf", layers=1, layer_mib=1), *flags]
    with gateway.run(tmp_path, *command, env={"LLAMA_ARG_MCP_SERVERS_CONFIG": "x"}) as served:
        for flag in ("-ag", "--mcp-servers-json", "--mcp-servers-config", "--connect"):
            assert f"{flag} is kept from the backends" in served.output()
            assert all(flag not in launch.argv for launch in launches(binary))
        assert not any("MCP" in name for launch in launches(binary) for name in launch.env)
        assert "secret" not in served.output()
    assert not problems(*command, cwd=tmp_path)


INI = """port = 7001
[*]
ctx-size = 2048 ; a comment
LLAMA_ARG_BATCH = 64
spec-type = ngram-mod
no-mmap = true
jinja = false
top_k = 20
tools = all
system-prompt = of another program
[a-model]
temp = 0
"""


@pytest.mark.parametrize(
    "binary",
    [
        pytest.param(lambda folder: fake_binary(folder, era="current"), id="fake"),
        *(
            pytest.param(lambda _: real.llama_server(), id="real", marks=pytest.mark.real)
            for _ in real.among("current")
        ),
    ],
)
def test_the_users_config_ini_is_honoured_under_run(tmp_path, monkeypatch, binary):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text(INI)
    command = [str(binary(tmp_path)), "-m", "a", "-c", "512"]
    config, notices = config_from_command(command, {"LLAMA_FRESH": "1"}, tmp_path)
    assert config.listen.port == 7001 and any("--tools in" in notice for notice in notices)
    assert (
        config.args_of("a", "off").as_dict()
        == read_args("-b 64 --no-mmap --no-jinja -m a -c 512").as_dict()
    )
    assert config.args_of("a", "ngram").spec_types() == ["ngram-mod"]
    assert any(notice.startswith("top_k in") and "skipped" in notice for notice in notices)
    older, _ = config_from_command([str(fake_binary(tmp_path)), "-m", "a"], {}, tmp_path)
    assert older.listen.port == 8080  # that build would not have read it


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("-ngl 0 --alias x --jinja --fit -ctx-ckpt 4 --spec-type ngram-mod:n_max=8,n_min=2", None),
        ("--spec-type ngram-simple --nope", "--nope"),
        ("--spec-type mpt:n_max=3", "Did you mean|has no --spec-type mpt"),
    ],
)
@pytest.mark.parametrize(
    "is_real", [False, *(pytest.param(True, marks=pytest.mark.real) for _ in real.among("ik"))]
)
def test_doctor_reads_iks_commands(tmp_path, is_real, flags, named):
    binary = real.llama_server() if is_real else fake_binary(tmp_path, era="ik")
    model = write_model(tmp_path / "m.gguf", layers=1, layer_mib=1, keys={"context_length": 512})
    found = problems(binary, "-m", model, *flags.split(), cwd=tmp_path)
    assert re.search(named, found[0]) if named else not found
