import struct

import gguf
import numpy as np
import pytest

from freetoken.errors import StartupError
from freetoken.models.gguf.file import open_gguf
from tests.support.gguf_files import write_gguf

METADATA = {"a.count": 7, "a.scale": 0.5, "a.flag": True, "a.text": "né", "a.words": ["x", "世"], "a.sizes": [3, -4]}
TENSORS = {name: np.arange(96, dtype=np.float32).reshape(3, 32) + index for index, name in enumerate("uvw")}


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", METADATA, TENSORS)


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "split.gguf", METADATA, TENSORS, split_max_tensors=1)
    return sorted(tmp_path.glob("split-*.gguf"))


def assert_holds_everything(model):
    assert {key: model.metadata[key] for key in METADATA} == METADATA
    assert model.tensors.keys() == TENSORS.keys()
    for name, tensor in model.tensors.items():
        assert (tensor.shape, tensor.type) == ((3, 32), gguf.GGMLQuantizationType.F32)
        assert tensor.path.read_bytes()[tensor.offset :][: tensor.num_bytes] == TENSORS[name].tobytes()


def assert_refused(path, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        open_gguf(path)
    assert "\n" not in str(refusal.value)


def test_it_finds_what_was_written(path):
    assert_holds_everything(open_gguf(path))


def test_any_part_opens_the_whole_of_a_split_file(parts):
    assert len(parts) == 3
    for part in parts:
        model = open_gguf(part)
        assert model.path == parts[0]
        assert_holds_everything(model)


def test_parts_that_are_missing_or_misnamed_are_refused(parts):
    parts[1].unlink()
    assert_refused(parts[0], "split-00002-of-00003.gguf is missing")
    parts[1].write_bytes(parts[2].read_bytes())
    assert_refused(parts[0], "is not part 2 of 3")
    assert_refused(parts[0].rename(parts[0].with_name("whole.gguf")), "is one of 3 parts")


def test_a_file_that_is_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in range(4, len(whole), 7):
        path.write_bytes(whole[:length])
        assert_refused(path, "is truncated")


def test_no_damage_to_a_header_gives_another_kind_of_error(path):
    whole = path.read_bytes()
    num_refused = 0
    for position in range(open_gguf(path).tensors["u"].offset):
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        try:
            dict(open_gguf(path).metadata)
        except StartupError:
            num_refused += 1
    assert num_refused > 200


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n", "is not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "GGUF version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims .* tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "claims .* metadata keys"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "claims .* bytes in a string"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**60), "claims .* items in an array"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 32, 31, 0), "unknown tensor type, number 31, in 't'"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 33, 8, 0), "not whole blocks of Q8_0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_by_its_cause(path, content, cause):
    path.write_bytes(content)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [("clip", None, "projector"), ("llama", "adapter", "LoRA"), ("llama", "imatrix", "importance matrix")],
)
def test_a_file_that_is_no_model_is_refused_as_what_it_is(path, architecture, kind, cause):
    assert_refused(write_gguf(path, {"general.type": kind}, TENSORS, architecture), cause)
