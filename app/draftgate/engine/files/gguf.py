"""What a GGUF file's header says. The weights are never read."""

import math
import re
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from draftgate.errors import ConfigError

MAX_HEADER_BYTES = 128 * 2**20
MAX_ENTRIES = 65_536  # of metadata keys, and of tensors
MAX_ARRAY_ITEMS = 2**21
MAX_PARTS = 1024
# Longer values (merges, scores, an embedded tokenizer.json) are skipped.
KEPT_ARRAY_ITEMS = 1024
KEPT_STRING_BYTES = 65_536
READ_BYTES = 2**18  # at a time; a header with a tokenizer has several MiB

Scalar = int | float | bool | str
Value = Scalar | tuple[Scalar, ...]

# ggml's type id -> name, elements in a block, bytes in a block.
TENSOR_TYPES: Mapping[int, tuple[str, int, int]] = {
    0: ("f32", 1, 4), 1: ("f16", 1, 2), 2: ("q4_0", 32, 18), 3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22), 7: ("q5_1", 32, 24), 8: ("q8_0", 32, 34), 10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110), 12: ("q4_k", 256, 144), 13: ("q5_k", 256, 176),
    14: ("q6_k", 256, 210), 15: ("q8_k", 256, 292), 16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74), 18: ("iq3_xxs", 256, 98), 19: ("iq1_s", 256, 50),
    20: ("iq4_nl", 32, 18), 21: ("iq3_s", 256, 110), 22: ("iq2_s", 256, 82),
    23: ("iq4_xs", 256, 136), 24: ("i8", 1, 1), 25: ("i16", 1, 2), 26: ("i32", 1, 4),
    27: ("i64", 1, 8), 28: ("f64", 1, 8), 29: ("iq1_m", 256, 56), 30: ("bf16", 1, 2),
    34: ("tq1_0", 256, 54), 35: ("tq2_0", 256, 66), 39: ("mxfp4", 32, 17),
    40: ("nvfp4", 64, 36), 41: ("q1_0", 128, 18),
}  # fmt: skip

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_TOKENS = "tokenizer.ggml.tokens"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_LENGTH = struct.Struct("<Q")
_REPOSITORY_KEY = re.compile(r"general\.(base_model\.\d+\.|source\.)(repo_)?url")
_REPOSITORY_URL = re.compile(r"https?://(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", re.ASCII)
_CUT_SHORT = "it is cut short or damaged. Download it again"


class GgufError(ConfigError):
    """A model file is missing, is not GGUF, or is damaged."""


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: str  # "q4_k", or "type 142" for one that only a fork knows
    size: int  # bytes


@dataclass(frozen=True, slots=True)
class Vocabulary:
    checksums: bytes = field(default=b"", repr=False)  # four bytes a token

    @property
    def size(self) -> int:
        return len(self.checksums) // 4

    def suits(self, other: "Vocabulary") -> bool:
        """llama.cpp's test of a drafter: at most 128 more tokens, and the same from id 5 on."""
        common = slice(5 * 4, min(self.size, other.size) * 4)
        same = self.checksums[common] == other.checksums[common]
        return same and abs(self.size - other.size) <= 128


@dataclass(frozen=True, slots=True)
class Gguf:
    files: tuple[Path, ...]  # every part of a split model
    metadata: Mapping[str, Value] = field(repr=False)
    tensors: tuple[Tensor, ...] = field(repr=False)
    vocabulary: Vocabulary
    foreign_layout: bool  # tensor types or sizes that upstream llama.cpp does not have

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def weights(self) -> int:
        """Bytes of all tensors."""
        return sum(tensor.size for tensor in self.tensors)

    @property
    def base_repositories(self) -> list[str]:
        """The Hugging Face repositories that this file was converted or trained from."""
        urls = (str(v) for key, v in self.metadata.items() if _REPOSITORY_KEY.fullmatch(key))
        return [found[1] for found in map(_REPOSITORY_URL.match, urls) if found]

    def shares_tokenizer_with(self, other: "Gguf") -> bool:
        """llama.cpp's test of a plain draft model, which also wants the same tokens added."""

        def agree(key: str) -> bool:
            stated = {each.metadata.get(f"tokenizer.ggml.{key}") for each in (self, other)}
            return len(stated - {None}) < 2

        keys = ["model", "add_bos_token", "add_eos_token"]
        for end in ("bos", "eos"):
            keys += [f"{end}_token_id"] * bool(self.metadata.get(f"tokenizer.ggml.add_{end}_token"))
        has_tokens = other.vocabulary.size > 0
        return has_tokens and self.vocabulary.suits(other.vocabulary) and all(map(agree, keys))

    def get(self, key: str) -> Value | None:
        """A key under the architecture's prefix, such as `context_length`."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, default: int = 0) -> int:
        """As `get`, for a count. Where the file has one for each layer, this is the largest."""
        value = self.get(key)
        values = value if isinstance(value, tuple) else (value,)
        return max((int(v) for v in values if isinstance(v, int) and v >= 0), default=default)


def read_gguf(path: Path | str) -> Gguf:
    """Read a model, with all its parts if it is split. Blocking; raises GgufError."""
    path = Path(path)
    first = _read_part(path)
    count = first.metadata.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return first
    name = _PART.fullmatch(path.name)
    if name is None or int(name[3]) != count or count > MAX_PARTS:
        raise GgufError(
            f"{path} is one of {count} parts, so its name must end in "
            f"-00001-of-{count:05}.gguf. Give the parts their original names."
        )
    paths = [path.with_name(f"{name[1]}-{n:05}-of-{name[3]}{name[4]}") for n in range(1, count + 1)]
    if int(name[2]) != 1:
        raise GgufError(f"{path} is not the model's first part. Name {paths[0].name} instead.")
    parts = [first, *map(_read_part, paths[1:])]
    return replace(
        first,
        files=tuple(paths),
        tensors=tuple(tensor for part in parts for tensor in part.tensors),
        foreign_layout=any(part.foreign_layout for part in parts),
    )


def try_gguf(path: Path | None) -> Gguf | None:
    """As `read_gguf`, but None for a file that is missing or damaged, or still being written."""
    try:
        return read_gguf(path) if path else None
    except GgufError:
        return None


def read_header(read: Callable[[int], bytes], size: int, name: str) -> Gguf:
    """Read a remote file's header. `read` gives its next bytes, if any. Raises GgufError."""
    try:
        return _parse(_Header(read, size), Path(name), size)
    except _Damage as error:
        raise GgufError(f"{name} cannot be read as a model: {error}.") from None


def is_part(name: str) -> bool:
    return _PART.fullmatch(name) is not None


def is_first_part(name: str) -> bool:
    """True too for a model that is not split."""
    return (part := _PART.fullmatch(name)) is None or int(part[2]) == 1


def _read_part(path: Path) -> Gguf:
    try:
        stat = path.stat()
        if not path.is_file():  # opening a pipe would block
            raise _Damage("it is not a file. Name the .gguf file itself")
        return _parse_file(path, stat.st_size, stat.st_mtime_ns)
    except FileNotFoundError:
        raise GgufError(f"{path} does not exist. Check the path, or download it.") from None
    except (OSError, ValueError, _Damage) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise GgufError(f"{path} cannot be read as a model: {cause}.") from None


class _Damage(Exception):
    pass


@lru_cache(maxsize=32)
def _parse_file(path: Path, size: int, _modified: int) -> Gguf:
    with path.open("rb") as file:
        return _parse(_Header(file.read, size), path, size)


def _parse(header: "_Header", path: Path, size: int) -> Gguf:
    tensor_count, key_count = header.start()
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise _Damage(f"it claims over {MAX_ENTRIES} keys or tensors. Download it again")
    metadata: dict[str, Value] = {}
    vocabulary = Vocabulary()
    for _ in range(key_count):
        key = header.name()
        if key == _TOKENS:
            vocabulary = header.vocabulary()
        elif (value := header.value()) is not None:
            metadata[key] = value
    entries = [header.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise _Damage(_CUT_SHORT)
    data_size = size - _round_up(header.position, alignment)
    tensors, foreign = _sized(entries, data_size, alignment)
    return Gguf((path,), metadata, tensors, vocabulary, foreign)


def _check_magic(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise _Damage("it is a Git LFS pointer. Run `git lfs pull`, or download the file itself")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise _Damage("it is a web page. Download the file itself, not the page about it")
    if len(start) < 8:
        raise _Damage(_CUT_SHORT)
    if not start.startswith(b"GGUF"):
        raise _Damage("it is not a GGUF file. Download or convert the model as GGUF")
    version = int.from_bytes(start[4:8], "little")
    if version not in (2, 3):
        raise _Damage(f"its GGUF version reads as {version}, not 2 or 3. Convert the model again")


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


_Entry = tuple[int, str, tuple[int, ...], int]  # offset, name, shape, type id


def _sized(
    entries: Sequence[_Entry], data_size: int, alignment: int
) -> tuple[tuple[Tensor, ...], bool]:
    """Size tensors by type, and by the gap to the next where a fork has redefined the type."""
    ordered = sorted(entries)
    tensors, foreign = [], False
    for index, (offset, name, shape, type_id) in enumerate(ordered):
        last = index == len(ordered) - 1
        room = (data_size if last else ordered[index + 1][0]) - offset
        type_name, block, block_bytes = TENSOR_TYPES.get(type_id, (f"type {type_id}", 1, 0))
        size = math.prod(shape) * block_bytes // block
        if type_id not in TENSOR_TYPES or not (last or _round_up(size, alignment) == room):
            foreign, size = True, room
        if last and (room < 0 or (room < size and not foreign)):
            raise _Damage(f"it lacks at least {size - room or -room:,} bytes. Download it again")
        tensors.append(Tensor(name, shape, type_name, min(size, room)))
    return tuple(tensors), foreign


class _Header:
    """A cursor that never follows a length beyond the file or the size limit."""

    def __init__(self, read: Callable[[int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._data = bytearray()  # the file from its start, as far as it has been read
        self.position = 0

    def _read_up_to(self, end: int) -> None:
        if end > self._size:
            raise _Damage(_CUT_SHORT)
        if end > MAX_HEADER_BYTES:
            raise _Damage(f"its header is over {MAX_HEADER_BYTES >> 20} MiB. Download it again")
        while len(self._data) < end:
            if not (more := self._read(READ_BYTES)):
                raise _Damage(_CUT_SHORT)
            self._data += more

    def _skip(self, count: int) -> None:
        self.position += count
        self._read_up_to(self.position)

    def _take(self, count: int) -> bytes:
        self._skip(count)
        return bytes(self._data[self.position - count : self.position])

    def start(self) -> tuple[int, ...]:
        """The numbers of tensors and of keys."""
        _check_magic(self._take(min(self._size, 64)))
        self.position = 8
        return self.unpack("QQ")

    def _strings(self, count: int) -> Iterator[bytearray]:
        """Reads in one tight loop, since a tokenizer has half a million strings."""
        data, end = self._data, self.position
        for _ in range(count):
            start = end + 8
            if start > len(data):
                self._read_up_to(start)
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                self._read_up_to(end)
            yield data[start:end]
        self.position = end

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack("<" + layout, self._take(struct.calcsize("<" + layout)))

    def _string(self) -> str | None:
        """The next string, or None for one too long to keep."""
        (length,) = self.unpack("Q")
        if length <= KEPT_STRING_BYTES:
            return self._take(length).decode(errors="replace")
        self._skip(length)
        return None

    def name(self) -> str:
        if not (name := self._string()):
            raise _Damage(_CUT_SHORT)
        return name

    def vocabulary(self) -> Vocabulary:
        kind, item_kind, count = self.unpack("IIQ")
        if (kind, item_kind) != (_ARRAY, _STRING) or count > MAX_ARRAY_ITEMS:
            raise _Damage(_CUT_SHORT)
        checksums = array("I", map(zlib.crc32, self._strings(count)))
        return Vocabulary(checksums.tobytes())

    def value(self) -> Value | None:
        """The next value, or None for one too long to keep."""
        (kind,) = self.unpack("I")
        if kind in _NUMBERS:
            return self.unpack(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise _Damage(_CUT_SHORT)
        kind, count = self.unpack("IQ")
        if count > MAX_ARRAY_ITEMS or not (kind in _NUMBERS or kind == _STRING):
            raise _Damage(_CUT_SHORT)
        if kind == _STRING:
            if count <= KEPT_ARRAY_ITEMS:
                return tuple(self._string() or "" for _ in range(count))
            for _ in self._strings(count):
                pass
        elif count <= KEPT_ARRAY_ITEMS:
            return self.unpack(f"{count}{_NUMBERS[kind]}")
        else:
            self._skip(count * struct.calcsize("<" + _NUMBERS[kind]))
        return None

    def tensor(self) -> _Entry:
        name = self.name()
        (dimensions,) = self.unpack("I")
        if dimensions > 4:
            raise _Damage(_CUT_SHORT)
        *shape, type_id, offset = self.unpack(f"{dimensions}QIQ")
        return offset, name, tuple(shape), type_id
