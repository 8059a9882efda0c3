"""Reads and checks the header of a GGUF file: its metadata, and where its tensors lie.

`gguf.GGUFReader` makes NumPy views of every string in the header, which takes seconds even for a vocabulary of 49,152
tokens, and several processes open the file at start-up. It also trusts the counts that it reads. This reader checks
each count against the size of the file, and decodes an array only when it is asked for.
"""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from freetoken.errors import StartupError
from freetoken.models.gguf.names import part_names

_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"
_VERSIONS = (2, 3)  # these differ only in that 3 may be big-endian; 1 had 32-bit counts
_MAX_DIMENSIONS = 4
# No model comes near these. They bound the time that a damaged header can take in a large file.
_MAX_KEYS = 1 << 16
_MAX_TENSORS = 1 << 18
_MAX_ARRAY_LENGTH = 1 << 23
_MAX_STRING_BYTES = 1 << 27

_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_STRING_LENGTH = struct.Struct("<Q")

# By `general.type`.
_NOT_MODELS = {
    "mmproj": "a multimodal projector (mmproj), not a language model: give the model's own file",
    "adapter": "a LoRA adapter, not a model: merge it into its base model first, with llama-export-lora",
    "imatrix": "an importance matrix (imatrix), not a model: give the model's own file",
}


class GgufTensor(NamedTuple):
    path: Path  # the part that holds it
    offset: int  # in bytes, from the start of that file
    num_bytes: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's


@dataclass(frozen=True)
class GgufModel:
    path: Path  # the first part of a split file
    metadata: Mapping[str, Any]  # plain Python values; an array is a list, decoded anew at each access
    tensors: dict[str, GgufTensor]  # of all parts


def is_gguf(path: Path) -> bool:
    """Whether a resolved model path names a GGUF file. Every other kind of checkpoint is a folder."""
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def open_gguf(path: Path) -> GgufModel:
    """`path` is a whole file, or any part of a split one. No tensor's data is read."""
    given = _read_part(path)
    num_parts = given.metadata.get("split.count") or 1
    if num_parts == 1:
        return given

    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != num_parts:
        raise StartupError(
            f"{path} is one of {num_parts} parts, whose names must end as in -00001-of-{num_parts:05}.gguf"
        )
    for part_path in paths:
        if not part_path.exists():
            raise StartupError(f"{part_path} is missing: the model is split into {num_parts} parts")

    parts = [given if part_path == path else _read_part(part_path) for part_path in paths]
    tensors: dict[str, GgufTensor] = {}
    for index, part in enumerate(parts):
        if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (index, num_parts):
            raise StartupError(f"{part.path} is not part {index + 1} of {num_parts}, as its name says")
        tensors |= part.tensors
    num_listed = sum(len(part.tensors) for part in parts)
    if not len(tensors) == num_listed == parts[0].metadata.get("split.tensors.count", num_listed):
        raise StartupError(f"the parts of {paths[0]} do not belong together: their tensors do not add up")
    return GgufModel(paths[0], parts[0].metadata, tensors)


def _read_part(path: Path) -> GgufModel:
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(len(_LFS_POINTER)))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _HeaderParser(path, data).parse()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def _check_magic(path: Path, first_bytes: bytes) -> None:
    if not first_bytes:
        raise StartupError(f"{path} is empty: download it again")
    if first_bytes == _LFS_POINTER:
        raise StartupError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if not first_bytes.startswith(_MAGIC):
        raise StartupError(f"{path} is not a GGUF file: it starts with {first_bytes[:8]!r}")


class _Array(NamedTuple):
    """An array in the metadata, still encoded. A large vocabulary takes five times the memory as Python objects."""

    item_type: GGUFValueType
    length: int
    data: bytes

    def decode(self) -> list[Any]:
        if self.item_type != GGUFValueType.STRING:
            return list(struct.unpack(f"<{self.length}{_STRUCT_CODES[self.item_type]}", self.data))
        data, read_length, prefix_bytes = self.data, _STRING_LENGTH.unpack_from, _STRING_LENGTH.size  # a hot loop
        strings = []
        end = 0
        for _ in range(self.length):
            start = end + prefix_bytes
            end = start + read_length(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "replace"))
        return strings


class _Metadata(Mapping[str, Any]):
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value.decode() if isinstance(value, _Array) else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class _HeaderParser:
    """The layout is: magic, version, two counts, the metadata, the list of tensors, padding, the tensors' data."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(_MAGIC)

    def parse(self) -> GgufModel:
        self._check_version()
        num_tensors = self._count("Q", _MAX_TENSORS, "tensors")
        num_keys = self._count("Q", _MAX_KEYS, "metadata keys")
        metadata = _Metadata({self._string(): self._value() for _ in range(num_keys)})
        self._check_is_model(metadata)

        listed = [self._tensor() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
            raise self._damaged("general.alignment is not a power of two")
        if not isinstance(metadata.get("split.count", 0), int):
            raise self._damaged("split.count is not an integer")
        data_start = self._position + -self._position % alignment
        tensors = {name: tensor._replace(offset=data_start + tensor.offset) for name, tensor in listed}
        if len(tensors) != num_tensors:
            raise self._damaged("two tensors have the same name")

        end = max((tensor.offset + tensor.num_bytes for tensor in tensors.values()), default=0)
        if end > len(self._data):
            raise StartupError(f"{self._path} is truncated, at {len(self._data):,} of {end:,} bytes: download it again")
        return GgufModel(self._path, metadata, tensors)

    def _check_version(self) -> None:
        raw = self._take(4)
        if int.from_bytes(raw, "big") in _VERSIONS:
            raise StartupError(f"{self._path} is a big-endian GGUF file, which is not supported")
        version = int.from_bytes(raw, "little")
        if version not in _VERSIONS:
            raise StartupError(f"{self._path} has GGUF version {version}, and only versions 2 and 3 are supported")

    def _check_is_model(self, metadata: Mapping[str, Any]) -> None:
        # Projectors are older than `general.type`, and some writers still give them another one.
        kind = "mmproj" if metadata.get("general.architecture") == "clip" else str(metadata.get("general.type"))
        if kind in _NOT_MODELS:
            raise StartupError(f"{self._path} is {_NOT_MODELS[kind]}")

    def _tensor(self) -> tuple[str, GgufTensor]:
        """The offset that is returned counts from the start of the data."""
        name = self._string()
        num_dimensions = self._count("I", _MAX_DIMENSIONS, "dimensions in a tensor")
        shape = tuple(reversed([self._number("Q") for _ in range(num_dimensions)]))
        type_id = self._number("I")
        offset = self._number("Q")
        if type_id not in GGML_QUANT_SIZES:
            raise StartupError(f"{self._path} has an unknown tensor type, number {type_id}, in {name!r}")
        tensor_type = GGMLQuantizationType(type_id)
        block_size, block_bytes = GGML_QUANT_SIZES[tensor_type]
        if math.prod(shape[-1:]) % block_size:
            raise self._damaged(f"the rows of {name!r} are not whole blocks of {tensor_type.name}")
        return name, GgufTensor(self._path, offset, math.prod(shape) // block_size * block_bytes, tensor_type, shape)

    def _value(self) -> Any:
        value_type = self._value_type()
        if value_type == GGUFValueType.STRING:
            return self._string()
        if value_type == GGUFValueType.ARRAY:
            return self._array()
        return self._number(_STRUCT_CODES[value_type])

    def _value_type(self) -> GGUFValueType:
        type_id = self._number("I")
        try:
            return GGUFValueType(type_id)
        except ValueError:
            raise self._damaged(f"a metadata value has the unknown type {type_id}") from None

    def _array(self) -> _Array:
        item_type = self._value_type()
        length = self._count("Q", _MAX_ARRAY_LENGTH, "items in an array")
        if item_type == GGUFValueType.ARRAY:
            raise self._damaged("its metadata has an array of arrays")  # which llama.cpp does not read either
        if item_type != GGUFValueType.STRING:
            return _Array(item_type, length, self._take(length * struct.calcsize(f"<{_STRUCT_CODES[item_type]}")))

        data, read_length, prefix_bytes = self._data, _STRING_LENGTH.unpack_from, _STRING_LENGTH.size  # a hot loop
        end = self._position
        try:
            for _ in range(length):
                end += prefix_bytes + read_length(data, end)[0]
        except (struct.error, OverflowError):
            raise self._ends_early() from None
        if end - self._position > _MAX_STRING_BYTES:
            raise self._damaged(f"it claims {end - self._position:,} bytes in an array of strings")
        return _Array(item_type, length, self._take(end - self._position))

    def _string(self) -> str:
        return self._take(self._count("Q", _MAX_STRING_BYTES, "bytes in a string")).decode(errors="replace")

    def _count(self, code: str, limit: int, what: str) -> int:
        count: int = self._number(code)
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, num_bytes: int) -> bytes:
        start = self._position
        self._position += num_bytes
        if self._position > len(self._data):
            raise self._ends_early()
        return self._data[start : self._position]

    def _ends_early(self) -> StartupError:
        return StartupError(f"{self._path} is truncated, in the middle of its header: download it again")

    def _damaged(self, cause: str) -> StartupError:
        return StartupError(f"{self._path} is damaged: {cause}")
