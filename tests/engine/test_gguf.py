import contextlib
import os
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftgate.engine.files.gguf import TENSOR_TYPES, GgufError, read_gguf
from tests.support.gguf_files import F16, Q8_0, write_gguf, write_model


def write_with_reference_library(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_context_length(8192)
    writer.add_head_count_kv([0, 8, 0, 4])
    writer.add_token_list([f"tøken{n}" for n in range(3000)])
    writer.add_token_merges([f"a {n}" for n in range(3000)])
    writer.add_token_scores([0.5] * 3000)
    writer.add_name("Tiny ☃")
    for layer in range(4):
        writer.add_tensor(f"blk.{layer}.attn_q.weight", np.zeros((3, 5), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_reads_what_the_reference_library_writes(tmp_path):
    model = read_gguf(write_with_reference_library(tmp_path / "m.gguf"))
    assert (model.architecture, model.metadata["general.name"]) == ("llama", "Tiny ☃")
    assert model.number("context_length") == 8192
    assert model.get("attention.head_count_kv") == (0, 8, 0, 4)
    assert model.number("attention.head_count_kv") == 8
    assert model.number("absent", 7) == 7
    assert (model.vocabulary.size, model.weights, model.foreign_layout) == (3000, 120, False)
    assert "tokenizer.ggml.merges" not in model.metadata


def test_type_table_agrees_with_the_reference_library():
    for type_id, (name, *sizes) in TENSOR_TYPES.items():
        kind = gguf.GGMLQuantizationType(type_id)
        assert (name, tuple(sizes)) == (kind.name.lower(), gguf.GGML_QUANT_SIZES[kind])


def test_split_model_is_read_whole_and_a_wrong_or_missing_part_is_named(tmp_path):
    write_with_reference_library(tmp_path / "m.gguf", split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    model = read_gguf(first)
    assert (model.files, len(model.tensors), model.weights) == ((first, second), 4, 120)
    with pytest.raises(GgufError, match=f"Name {first.name} instead"):
        read_gguf(second)
    second.unlink()
    with pytest.raises(GgufError, match=f"{second.name} does not exist"):
        read_gguf(first)
    with pytest.raises(GgufError, match="original names"):
        read_gguf(first.rename(tmp_path / "renamed.gguf"))


def test_vocabularies_suit_as_llama_cpp_judges_them(tmp_path):
    def vocabulary(tokens):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return read_gguf(write_gguf(path, {"tokenizer.ggml.tokens": tokens})).vocabulary

    words = [f"w{n}" for n in range(500)]
    target = vocabulary(words)
    assert target == vocabulary(words) != vocabulary(words[1:])
    assert target.suits(vocabulary(["<s>", *words[1:], *["pad"] * 128]))
    assert not target.suits(vocabulary([*words, *["pad"] * 129]))
    assert not target.suits(vocabulary([*words[:-1], "other"]))


@pytest.mark.parametrize("tensor", [("a", (64, 64), 142, 1024), ("a", (64, 64), Q8_0, 1024)])
def test_a_forks_tensors_are_sized_by_their_offsets(tmp_path, tensor):
    model = read_gguf(write_gguf(tmp_path / "m.gguf", {}, [tensor, ("b", (64,), F16)]))
    assert (model.foreign_layout, model.weights) == (True, 1024 + 128)


def test_an_unfinished_download_is_named_and_read_afresh_once_whole(tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=2, layer_mib=1)
    size = path.stat().st_size
    os.truncate(path, size - 1000)
    with pytest.raises(GgufError, match="lacks at least 1,000 bytes"):
        read_gguf(path)
    os.truncate(path, size)
    assert read_gguf(path).number("block_count") == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b'\x10\0\0\0\0\0\0\0{"safetensors"', "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version reads as 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims over"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63), "cut short"),
    ],
)
def test_what_is_not_a_model_says_what_it_is(tmp_path, content, message):
    (path := tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(GgufError, match=message):
        read_gguf(path)


def test_a_folder_and_an_oversized_header_are_refused(tmp_path):
    with pytest.raises(GgufError, match="not a file"):
        read_gguf(tmp_path)
    (path := tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**28))
    os.truncate(path, 2**29)
    with pytest.raises(GgufError, match="over 128 MiB"):
        read_gguf(path)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.dictionaries(st.integers(0, 700), st.integers(0, 255), max_size=4), st.integers(0, 2000))
def test_damage_gives_a_gguf_error_or_sizes_within_the_file(tmp_path_factory, changes, keep):
    path = tmp_path_factory.mktemp("damaged") / "m.gguf"
    metadata = {"general.architecture": "x", "x.a": [1, 2], "tokenizer.ggml.tokens": ["a", "b"]}
    write_gguf(path, metadata, [(f"t{n}", (4, 4), F16) for n in range(10)])
    data = bytearray(path.read_bytes())
    for position, byte in changes.items():
        data[position] = byte
    path.write_bytes(data[:keep])
    with contextlib.suppress(GgufError):
        model = read_gguf(path)
        assert all(tensor.size >= 0 for tensor in model.tensors)
        assert model.weights <= keep
