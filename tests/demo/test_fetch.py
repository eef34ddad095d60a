import io
import json
import threading

import gguf
import httpx
import numpy as np
import pytest
from rich.console import Console

from draftgate.demo import binary, models
from draftgate.demo.cache import building
from draftgate.demo.convert import interleave_rotary_halves
from draftgate.errors import DraftgateError
from tests.support import real

MODEL = models.Model("someone/Tiny", gguf.LlamaFileType.ALL_F32)
QUERY = np.arange(32, dtype=np.float32).reshape(8, 4)


@pytest.fixture
def console():
    return Console(file=io.StringIO())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A one-tensor checkpoint in place of Hugging Face. Gives its folder."""
    folder = tmp_path / "hub" / "models--someone--Tiny" / "snapshots" / "main"
    folder.mkdir(parents=True)
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 8, "hidden_size": 8}
    sizes |= {"intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "vocab_size": 2}
    files = {
        "config.json": sizes | {"bos_token_id": 0, "eos_token_id": 0},
        "tokenizer.json": {
            "model": {"vocab": {"a": 1, "<s>": 0}, "merges": [["a", "a"]]},
            "added_tokens": [{"content": "<s>", "special": True}],
        },
        "tokenizer_config.json": {"chat_template": "template"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    weights = (QUERY.view(np.uint32) >> 16).astype("<u2").tobytes()
    tensor = {"dtype": "BF16", "shape": [8, 4], "data_offsets": [0, len(weights)]}
    header = json.dumps({"model.layers.0.self_attn.q_proj.weight": tensor}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + weights)
    monkeypatch.setattr(models, "hf_hub_download", lambda _, name: str(folder / name))
    return folder


def offline(*_, **__):
    raise ConnectionError("no route to host")


def test_rotary_halves_are_interleaved_within_each_head():
    rows = np.arange(8, dtype=np.float32).reshape(8, 1)
    assert interleave_rotary_halves(rows, heads=2).ravel().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]


def test_a_model_is_converted_once_and_then_needs_no_network(hub, tmp_path, console, monkeypatch):
    path = models.fetch_model(MODEL, tmp_path, console)
    (tensor,) = gguf.GGUFReader(path).tensors
    assert tensor.name == "blk.0.attn_q.weight"
    assert np.array_equal(tensor.data, QUERY[[0, 2, 1, 3, 4, 6, 5, 7]])
    monkeypatch.setattr(models, "hf_hub_download", offline)
    assert models.fetch_model(MODEL, tmp_path, console) == path


@pytest.mark.parametrize("keep", [0, 4, 20, -10])
def test_a_cut_download_is_named_and_leaves_no_model(hub, tmp_path, console, keep):
    weights = hub / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:keep])
    with pytest.raises(DraftgateError, match=r"Delete .*models--someone--Tiny and try again"):
        models.fetch_model(MODEL, tmp_path, console)
    assert {path.suffix for path in (tmp_path / "models").iterdir()} <= {".lock"}


def test_without_a_network_the_errors_say_what_to_do(tmp_path, console, monkeypatch):
    monkeypatch.setattr(models, "hf_hub_download", offline)
    monkeypatch.setattr(binary.rattler, "solve", offline)
    with pytest.raises(DraftgateError, match="someone/Tiny from Hugging Face: no route"):
        models.fetch_model(MODEL, tmp_path, console)
    with pytest.raises(DraftgateError, match="llama-server of your own on PATH"):
        binary.install_llama_server(1, tmp_path, console)


def test_an_interrupted_install_is_done_again(tmp_path, console, monkeypatch):
    executable = binary.installed_path(1, tmp_path)
    attempts = []

    async def install(*_):
        attempts.append(executable.exists())
        executable.parent.mkdir(parents=True)
        executable.touch()
        if len(attempts) == 1:
            raise ConnectionError

    monkeypatch.setattr(binary, "_install", install)
    with pytest.raises(DraftgateError):
        binary.install_llama_server(1, tmp_path, console)
    for _ in range(2):
        assert binary.install_llama_server(1, tmp_path, console) == executable
    assert attempts == [False, False]


def test_a_cache_that_cannot_be_written_is_named(tmp_path, console):
    (tmp_path / "models").touch()
    with pytest.raises(DraftgateError, match=r"cannot write .*Tiny"):
        models.fetch_model(MODEL, tmp_path, console)


def test_a_second_fetch_waits_for_the_first(tmp_path, console):
    order, waiting = [], threading.Event()
    console.print = lambda *_, **__: waiting.set()

    def second():
        with building(tmp_path / "thing", console):
            order.append("second")

    thread = threading.Thread(target=second)
    with building(tmp_path / "thing", console):
        thread.start()
        assert waiting.wait(30)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


@pytest.mark.real
@pytest.mark.parametrize("name", ["135m-q8", "360m-f32"])
def test_a_converted_model_makes_sense(name):
    with real.direct_server("-m", real.model(name), "-c", "256", "--no-warmup") as server:
        body = {"prompt": "Monday, Tuesday, Wednesday,", "n_predict": 3, "temperature": 0}
        reply = httpx.post(f"{server.url}/completion", json=body, timeout=120)
    assert reply.json()["content"] in (" Thursday, Friday", " and Thursday.")
