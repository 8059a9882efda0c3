"""The weights that are read from llama-quantize's files are exactly those that the gguf package dequantizes."""

import shutil
import subprocess

import gguf
import pytest
import torch

from freetoken.models.gguf.file import open_gguf
from freetoken.models.loading import ModelSource
from freetoken.models.readers.gguf_tensor import stored_tensor
from tests.support.gguf_models import GgufContents, convert, logprob_error
from tests.support.models import save_tiny_model

SETTINGS = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_local_experts": 2,
    "initializer_range": 0.06,
}
# llama-quantize's name for a mix of types, and the type that the mix is there to test.
MIXES = {
    **{each: each for each in ("F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q6_K", "IQ4_NL", "IQ4_XS")},
    **{each: each for each in ("Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ1_0", "TQ2_0")},
    "Q5_K_M": "Q5_K",
    "Q4_K_M": "Q4_K",
    "Q3_K_M": "Q3_K",
    "IQ2_M": "IQ2_S",
    "MXFP4_MOE": "MXFP4",
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A model in float32, and an importance matrix for it, which the smallest types need."""
    assert shutil.which("llama-quantize"), "llama.cpp's llama-quantize must be on PATH"
    folder = tmp_path_factory.mktemp("unquantized")
    contents = convert(save_tiny_model(folder, family="mixtral", **SETTINGS))
    importance = {}
    for name, tensor in contents.tensors.items():
        if tensor.ndim > 1:
            num_experts = len(tensor) if tensor.ndim == 3 else 1
            importance[f"{name}.in_sum2"] = 1 + torch.rand(num_experts, tensor.shape[-1])
            importance[f"{name}.counts"] = torch.ones(num_experts, 1)
    description = {".imatrix.datasets": ["random"], ".imatrix.chunk_count": 1, ".imatrix.chunk_size": 1}
    return (
        contents.write(folder / "model.gguf"),
        GgufContents("imatrix", description, importance).write(folder / "imatrix.gguf"),
    )


@pytest.mark.parametrize(("mix", "type_name"), MIXES.items())
def test_the_weights_are_exactly_the_files(inputs, tmp_path, cpu, reference, mix, type_name):
    source, importance = inputs
    path = tmp_path / "quantized.gguf"
    subprocess.run(["llama-quantize", "--imatrix", importance, source, path, mix, "1"], check=True)

    listed = open_gguf(path).tensors
    assert type_name in {tensor.type.name for tensor in listed.values()}
    weights = {}
    for tensor in gguf.GGUFReader(path).tensors:
        weights[tensor.name] = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        assert stored_tensor(tensor.name, listed[tensor.name]).read().float().equal(weights[tensor.name])

    if not any(stored_tensor(*each).widened_from for each in listed.items()):
        assert ModelSource(path).footprint.num_bytes <= 1.05 * sum(tensor.num_bytes for tensor in listed.values())
    metadata = {key.removeprefix("llama."): each for key, each in open_gguf(path).metadata.items() if "llama." in key}
    floats = GgufContents("llama", metadata, weights).write(tmp_path / "floats.gguf")
    for kernels in (cpu, reference):  # these multiply quantized weights by 8-bit activations
        assert logprob_error(path, floats, kernels) < 0.05
