"""The weights that are read from a GGUF file are exactly those that the gguf package dequantizes."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as GgmlType

from freetoken.errors import StartupError
from freetoken.models.gguf.file import open_gguf
from freetoken.models.readers.gguf_blocks import BLOCK_DECODERS, decode_blocks
from freetoken.models.readers.gguf_tensor import stored_tensor
from tests.support.gguf_models import Blocks, GgufContents, random_blocks

CPU = torch.device("cpu")
AT_THEIR_OWN_SIZE = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    "NVFP4",
]
WIDENED_BITS = {
    **dict.fromkeys(["TQ1_0", "TQ2_0"], 4.5),
    **dict.fromkeys(["Q3_K", "IQ3_S"], 6.5625),
    **dict.fromkeys(["IQ3_XXS", "IQ2_XXS", "IQ1_S"], 9),
    **dict.fromkeys(["Q2_K", "IQ2_XS", "IQ2_S", "IQ1_M"], 32),
}


def stored(folder, tensor):
    path = GgufContents("llama", {}, {"first": torch.ones(3), "weight": tensor}).write(folder / "model.gguf")
    return stored_tensor("weight", open_gguf(path).tensors["weight"])


def stored_bits(ggml_type):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    return 8 * block_bytes / block_size


@pytest.mark.parametrize("name", AT_THEIR_OWN_SIZE)
def test_a_type_that_the_kernels_run_keeps_its_weights_and_its_size(tmp_path, name):
    blocks = random_blocks(GgmlType[name], (3, 11, 768))
    tensor = stored(tmp_path, blocks)
    assert tensor.read().equal(blocks.dequantize())
    assert tensor.open().format.name == name
    assert tensor.widened_from is None
    assert tensor.open().bits_per_weight <= 1.03 * stored_bits(blocks.type)


@pytest.mark.parametrize(("name", "bits"), WIDENED_BITS.items())
def test_any_other_type_is_widened_without_loss(tmp_path, name, bits):
    blocks = random_blocks(GgmlType[name], (33, 768))
    tensor = stored(tmp_path, blocks)
    assert tensor.read().equal(blocks.dequantize())
    assert tensor.widened_from == (name, stored_bits(blocks.type))
    assert tensor.open().bits_per_weight == bits


@pytest.mark.parametrize("ggml_type", BLOCK_DECODERS, ids=lambda each: each.name)
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (9, 1)], ids=str)
def test_decoded_blocks_have_the_parts_that_their_format_names(ggml_type, shape):
    num_rows, width = shape[0], shape[1] * gguf.GGML_QUANT_SIZES[ggml_type][0]
    blocks = random_blocks(ggml_type, (num_rows, width))
    weights = decode_blocks(torch.tensor(blocks.data), ggml_type)
    weight_format = weights.format
    assert weights.dequantize().equal(blocks.dequantize())
    assert weights.codes.dtype == torch.uint8 and int(weights.codes.max()) < 1 << weight_format.bits
    assert weights.scales.dtype == weight_format.scale_dtype
    assert weights.scales.shape == (num_rows, -(-width // weight_format.block_size))
    assert all(tensor.is_contiguous() for tensor in weights.tensors if tensor is not None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_plain_floats_stay_as_they_are(tmp_path, dtype):
    weights = torch.randn(5, 7).to(dtype)
    read = stored(tmp_path, weights).read()
    assert read.dtype == dtype and read.equal(weights)


@pytest.mark.parametrize("rows", [slice(2, 5), slice(1, None, 3), torch.tensor([7, 0, 0, 8, 3, 1])], ids=str)
def test_any_rows_can_be_read(tmp_path, rows):
    blocks = random_blocks(GgmlType.Q6_K, (9, 512))
    assert stored(tmp_path, blocks).open()[rows].read_floats(CPU).equal(blocks.dequantize()[rows])


def test_a_type_that_the_gguf_package_cannot_read_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"weight in .* has the type Q8_K, which is not supported"):
        stored(tmp_path, Blocks(GgmlType.Q8_K, np.zeros((1, 292), np.uint8)))


def test_a_file_that_shrinks_after_it_was_opened_is_reported(tmp_path):
    tensor = stored(tmp_path, torch.ones(64, 64))
    with (tmp_path / "model.gguf").open("r+b") as file:
        file.truncate(9000)
    with pytest.raises(StartupError, match="was truncated while it was being read"):
        tensor.read()
