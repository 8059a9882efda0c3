"""Safetensors checkpoints that were quantized before they were saved.

Each method's file holds its config and its tensors' names and layouts. The methods share `encodings.py`, which makes
a matrix of codes and scales. A checkpoint's tensors say which layers are quantized, and how: the lists of layers in
its config are patterns over the module names of whichever version of transformers wrote it.
"""

from pathlib import Path
from typing import Any

import msgspec

from freetoken.errors import StartupError
from freetoken.models.readers.prequantized.auto_round import AutoRound
from freetoken.models.readers.prequantized.awq import Awq
from freetoken.models.readers.prequantized.compressed_tensors import CompressedTensors
from freetoken.models.readers.prequantized.fp8 import Fp8
from freetoken.models.readers.prequantized.gptq import Gptq
from freetoken.models.readers.prequantized.method import Method, unsupported
from freetoken.models.readers.prequantized.modelopt import ModelOpt
from freetoken.models.readers.prequantized.mxfp4 import Mxfp4
from freetoken.models.readers.prequantized.parts import group_by_module
from freetoken.models.readers.stored import StoredTensor
from freetoken.runtime.files import read_json

# By `quant_method`.
METHODS: dict[str, type[Method]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}

# Older tools leave config.json as it was, and write one of these.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def read_quantization(folder: Path, hf_config: dict[str, Any]) -> Method | None:
    """None if the checkpoint is not quantized. Refuses every config that cannot be honoured."""
    source, config = _find_config(folder, hf_config)
    if not config:
        return None
    name = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    if not isinstance(name, str):
        raise StartupError(f"the checkpoint is quantized, but {source} names no quant_method")
    if name.lower() not in METHODS:
        raise unsupported(f"the quant_method {name!r}", ", ".join(METHODS))
    try:
        return msgspec.convert(config, METHODS[name.lower()])
    except msgspec.ValidationError as error:
        raise StartupError(f"the quantization config in {source} has a bad value: {error}") from error


def join_quantized(tensors: dict[str, StoredTensor], method: Method) -> dict[str, StoredTensor]:
    """Puts one tensor in place of each quantized weight's codes, scales and zero points."""
    joined = dict(tensors)
    for module in group_by_module(tensors):
        if module.is_quantized:
            weight = method.join(module)
            module.check_nothing_is_left()
            for name in module.taken_names:
                del joined[name]
            joined[module.weight_name] = weight
    return joined


def _find_config(folder: Path, hf_config: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    if hf_config.get("quantization"):
        raise unsupported("MLX's quantization")
    text_config = hf_config.get("text_config") or {}
    for holder in (hf_config, text_config):
        if config := holder.get("quantization_config") or holder.get("compression_config"):
            return folder / "config.json", config if isinstance(config, dict) else {"quant_method": config}
    for file_name, method_name in _SIDE_FILES.items():
        if (path := folder / file_name).exists():
            return path, {"quant_method": method_name} | read_json(path, dict[str, Any])
    return folder / "config.json", {}
