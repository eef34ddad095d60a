"""`draftgate drafters`, against a mock Hub."""

import errno
import json
import shutil
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from hypothesis import given
from hypothesis import strategies as st

from draftgate.cli import drafters as cli
from draftgate.cli.main import main
from draftgate.drafters import hub as client
from tests.support.drafters import COMMIT, based_on, dflash, dflash2, dspark, gguf, model, snapshot
from tests.support.fake_llama import fake_binary
from tests.support.hub import TOKEN, mock_hub
from tests.support.real import free_port

OWN, BASE = "quant/Nova-8B-GGUF", "maker/Nova-8B"


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    return fake_binary(tmp_path_factory.mktemp("build"), era="current")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, cache, monkeypatch):
    """The model is in the cache. The library read its variables when it was imported."""
    with mock_hub() as hub:
        weights = model(snapshot(cache, OWN) / "Nova-8B-Q8_0.gguf")
        hub.add(OWN, {weights.name: weights}, BASE)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The library's pauses, which take no time."""
    clock = SimpleNamespace(**vars(time) | {"sleep": (waits := []).append})
    for module in (file_download, huggingface_hub.utils._http):
        monkeypatch.setattr(module, "time", clock)
    return waits


@pytest.fixture
def drafters(binary, hub, capsys):
    def drafters(*options, words=("-hf", OWN), code=0):
        with pytest.raises(SystemExit) as end:
            main(["drafters", *options, str(binary), *map(str, words)])
        out, err = capsys.readouterr()
        assert end.value.code == code, out + err
        [result] = json.loads(out)["models"].values() if "--json" in options else [{}]
        return SimpleNamespace(out=out, err=err, **result)

    return drafters


def fetched(cache):
    paths = cache.glob("models--*/snapshots/b*/**/*.gguf")
    return sorted(f"{p.relative_to(cache).parts[0][8:]}/{p.name}" for p in paths)


def names(listing):
    return [row["name"] for row in listing.drafters]


def test_a_companion_in_a_subfolder_is_fetched_once_in_one_quantisation(
    drafters, hub, cache, tmp_path
):
    kinds = {"Q2_K": "q2", "Q4_K_M": "q4", "F16": "f16"}
    files = {f"dspark/Nova-{q}.gguf": dspark(tmp_path / q, bits=b) for q, b in kinds.items()}
    hub.repositories[OWN].files |= {"dflash-Nova.gguf": dflash(tmp_path / "flash"), **files}
    listing = drafters()
    assert listing.out.splitlines()[0] == f"{OWN}, from {BASE}"
    assert listing.out.splitlines()[2].split()[3:] == [
        *("yes", "yes", "quant", "(publisher)"),
        f"{OWN}/dspark/Nova-Q4_K_M.gguf",
    ]
    assert fetched(cache) == []
    assert f"from {OWN}." in drafters("--fetch").err
    again = drafters("--fetch", "--json")
    assert fetched(cache) == ["quant--Nova-8B-GGUF/Nova-Q4_K_M.gguf"]
    assert [(row["type"], row["on_this_machine"]) for row in again.drafters] == [
        ("draft-dspark", True),
        ("draft-dflash", False),
    ]
    assert again.drafters[0]["name"] == f"{OWN}/dspark/Nova-Q4_K_M.gguf"
    assert (snapshot(cache, OWN).parents[1] / "refs" / "main").read_text() == COMMIT
    drafters("--fetch", "--pick", "dflash-nova.gguf")
    assert len(fetched(cache)) == 2


def test_other_repositories_are_found_by_base_by_conversion_and_by_name(drafters, hub, tmp_path):
    for number in range(3):  # these fill the first page
        hub.add(f"tuner/Story-{number}", {"story.gguf": gguf(tmp_path / "story")}, BASE)
    (tensors := tmp_path / "tensors").touch()
    hub.add("lab/Nova-DFlash", {"model.safetensors": tensors}, BASE)
    hub.add("lab/Nova-EAGLE3", {"model.safetensors": tensors}, BASE)
    hub.add("fan/DFlash-GGUF", {"q8.gguf": dflash(tmp_path / "a")}, "lab/Nova-DFlash")
    hub.add("lab/Spark", {"dspark.gguf": dspark(tmp_path / "b")}, BASE)
    hub.add("lab/Nova-8B-DRAFT", {"small.gguf": gguf(tmp_path / "c")})
    listing = drafters("--json")
    assert names(listing) == [
        "lab/Spark/dspark.gguf",
        "fan/DFlash-GGUF/q8.gguf",
        "lab/Nova-8B-DRAFT/small.gguf",
    ]
    assert listing.notes == ["lab/Nova-EAGLE3 has no GGUF file, so llama-server cannot load it."]
    assert not any("Story" in address for _, address, _ in hub.requests)


def test_the_origin_comes_from_the_header_or_is_said_to_be_unknown(drafters, hub, tmp_path):
    hub.add("maker/Spark", {"dspark.gguf": dspark(tmp_path / "hub" / "a")}, BASE)
    stated = model(tmp_path / "one" / "model.gguf", top=based_on(BASE))
    [row] = drafters("--json", words=["-m", stated]).drafters
    assert (row["repository"], row["from_publisher"]) == ("maker/Spark", True)
    words = ["-m", model(tmp_path / "two" / "model.gguf")]
    assert "--pick OWNER/REPOSITORY" in drafters(words=words).out
    assert drafters("--json", "--fetch", "--pick", "maker/Spark", words=words).fetched


def test_a_file_for_another_model_costs_only_its_header(drafters, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "RANGE_BYTES", 1024)
    wrong = dspark(tmp_path / "wrong", embedding_length=512, rows=1024)
    (page := tmp_path / "page").write_text("<html>")
    hub.repositories[OWN].files |= {"dspark-Other.gguf": wrong, "mtp-Nova.gguf": page}
    result = drafters("--fetch", code=1)
    assert "no drafter to fetch" in result.err and "it is a web page" in result.out
    assert 0 < hub.sent < wrong.stat().st_size / 20


def test_a_third_partys_file_needs_a_yes_or_its_name(drafters, hub, cache, tmp_path, monkeypatch):
    hub.add("lab/Spark", {"dspark.gguf": dspark(tmp_path / "a")}, BASE)
    hub.add("fan/Spark", {"dspark.gguf": dspark(tmp_path / "b", rows=32)}, BASE)
    refused = drafters("--fetch", code=1)
    assert "lab (third party)" in refused.out and "--yes" in refused.err
    assert "Several" in drafters("--fetch", "--pick", "dspark.gguf", code=1).err
    assert "names no drafter" in drafters("--fetch", "--pick", "lab/None", code=1).err
    hub.repositories[OWN].files["dflash.gguf"] = dflash(tmp_path / "c")
    asked = []
    monkeypatch.setattr(cli, "_agrees", asked.append)
    drafters("--fetch")
    assert asked == ["lab/Spark/dspark.gguf is not from the model's publisher. Download it?"]
    assert fetched(cache) == ["quant--Nova-8B-GGUF/dflash.gguf"]
    drafters("--fetch", "--yes")
    drafters("--fetch", "--pick", "fan/Spark/dspark.gguf")
    assert fetched(cache)[:2] == ["fan--Spark/dspark.gguf", "lab--Spark/dspark.gguf"]


def test_what_cannot_run_or_has_no_room_is_listed_and_not_fetched(
    drafters, hub, cache, tmp_path, monkeypatch
):
    hub.repositories[OWN].files |= {"dflash2.gguf": dflash2(tmp_path / "a")}
    assert "newer llama-server, with --spec-type draft-dflash2" in drafters("--fetch", code=1).out
    hub.repositories[OWN].files |= {"dspark.gguf": dspark(tmp_path / "b")}
    monkeypatch.setenv("DRAFTGATE_MEMORY", "1MiB")
    assert "no room in memory" in drafters("--fetch", code=1).err
    assert fetched(cache) == []


def test_a_gated_repository_is_named_and_the_token_goes_to_the_hub_alone(
    drafters, hub, cache, tmp_path, monkeypatch
):
    hub.add("maker/Spark", {"dspark.gguf": dspark(tmp_path / "a")}, BASE, gated=True)
    assert "maker/Spark is gated: accept its terms" in drafters("--fetch", code=1).out
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "refused the token" in drafters(code=1).err
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    result = drafters("--fetch")
    assert fetched(cache) == ["maker--Spark/dspark.gguf"] and TOKEN not in result.out + result.err
    sent = [headers for _, address, headers in hub.requests if address.startswith(hub.files_url)]
    assert sent and not any(headers["Authorization"] for headers in sent)


def test_with_no_hub_the_machines_drafters_are_listed(drafters, hub, cache, monkeypatch, waits):
    dspark(snapshot(cache, OWN) / "dspark.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = drafters()
    assert "this machine" in offline.out and "HF_HUB_OFFLINE" in offline.err and not hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_port()}")
    away = drafters(code=1)
    assert "this machine" in away.out and not waits
    assert away.err.count("\n") == 1 and "The Hub does not answer" in away.err


def test_a_rate_limit_is_waited_out_or_named(drafters, hub, tmp_path, waits):
    hub.add("maker/Spark", {"dspark.gguf": dspark(tmp_path / "a")}, BASE)
    hub.limited = {"filter=": 1}
    assert names(drafters("--json")) == ["maker/Spark/dspark.gguf"] and waits == [8]
    hub.limited = {OWN: 1}
    assert "limits requests" in drafters(code=1).err


@pytest.mark.parametrize(
    ("fault", "sentence"),
    [
        ("small disk", "free some space"),
        (OSError(errno.ENOSPC, "No space left on device"), "free some space"),
        (KeyboardInterrupt(), "interrupted"),
    ],
)
def test_a_failed_download_leaves_nothing(
    drafters, hub, cache, tmp_path, monkeypatch, fault, sentence
):
    def write_half(_url, file, **_):
        file.write(b"GGUF")
        raise fault

    hub.repositories[OWN].files["dspark.gguf"] = dspark(tmp_path / "a")
    if fault == "small disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr(file_download, "http_get", write_half)
    assert sentence in drafters("--fetch", code=1).err.splitlines()[-1]
    assert fetched(cache) == [] and not list(cache.glob("*/blobs/*"))


def test_a_broken_connection_resumes_and_a_dead_one_is_named(drafters, hub, cache, tmp_path, waits):
    hub.repositories[OWN].files["dspark.gguf"] = file = dspark(tmp_path / "a")
    hub.cuts = 100
    assert "broke off" in drafters("--fetch", code=1).err.splitlines()[-1]
    assert fetched(cache) == []
    hub.cuts = 1
    with open(drafters("--fetch", "--json").fetched, "rb") as copy:  # noqa: PTH123
        assert copy.read() == file.read_bytes()
    assert not hub.requests[-1][2]["Range"].startswith("bytes=0-")


def test_a_repositorys_names_are_data(drafters, hub, cache, tmp_path):
    file = dspark(tmp_path / "a")
    paths = ["../../dspark.gguf", "/dspark.gguf", "--dspark.gguf", "dspark\x1b[2J.gguf"]
    hub.repositories[OWN].files |= dict.fromkeys([*paths, "a\\..\\dspark.gguf"], file)
    hub.repositories[OWN].bases += ("evil/\x1b[2J",)
    hub.add("../dspark", {"dspark.gguf": file}, BASE)
    hub.add("maker/Spark", {"dspark.gguf": file}, BASE, commit="../../..")
    result = drafters("--fetch", "--yes", code=1)
    assert "no drafter found" in result.out and "\x1b" not in result.out + result.err
    assert hub.sent == 0


@given(st.lists(st.sampled_from(["a", ".", "..", "/", "\\", "-", " ", "\n", "\x9b", "é", ":"])))
def test_a_listed_file_stays_in_its_snapshot(pieces):
    listed = [{"rfilename": "".join(pieces) + ".gguf"}, {"rfilename": "ok/é.gguf"}]
    files = client._read(huggingface_hub.ModelInfo(id=OWN, sha=COMMIT, siblings=listed)).files
    assert files[-1].path == "ok/é.gguf"
    for part in files[0].path.split("/"):
        assert part.isprintable() and part[0] not in ".- " and not set(part) & set("\\:")


def test_a_model_that_is_not_here_is_named(drafters, hub):
    assert "once the model has loaded" in drafters(words=["-hf", "quant/Else"], code=1).err
    assert not hub.requests
