"""The entry point for loading a model that the decoder runs."""

from pathlib import Path
from typing import Any

import torch

from freetoken.errors import NeedsTransformers
from freetoken.kernels.check import ModelShape
from freetoken.kernels.interface import GROUP_SIZE, NO_WINDOW, Kernels
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.decoder import Decoder
from freetoken.models.hf_config import read_hf_config
from freetoken.models.load_config import load_config

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SCALE_BYTES = 2  # each group of quantized weights has one 16-bit scale
_INT4_OVERHEAD = 1.2  # an allowance for the matrices that an int4 model keeps in 8 bits


class ModelSource:
    """A checkpoint and the precision to load it in. It gives the model's sizes before any weight is read.

    The constructor raises NeedsTransformers for a model that only transformers can run.
    """

    def __init__(
        self,
        folder: str | Path,
        dtype: str = "auto",
        bits: int | None = None,
        *,
        hf_config: dict[str, Any] | None = None,
        max_model_len: int | None = None,
    ) -> None:
        """`bits` is 8 or 4 to quantize the weights as they load.

        `hf_config` is the result of `read_hf_config(folder)`. Passing it saves importing transformers.
        `max_model_len` is the user's --max-model-len, and never a length that was derived from free memory.
        """
        self.folder = Path(folder)
        self.bits = bits
        self.hf_config = read_hf_config(self.folder) if hf_config is None else hf_config
        self.config = load_config(self.folder, self.hf_config, max_model_len)
        if any(self.folder.glob("pytorch_model*.bin")) and not any(self.folder.glob("model*.safetensors")):
            raise NeedsTransformers("its weights are not in safetensors files")
        if dtype == "auto":
            dtype = self.config.dtype if self.config.dtype in _DTYPES else "float32"
        self.dtype_name = dtype
        self._dtype = _DTYPES[dtype]

    @property
    def shape(self) -> ModelShape:
        config = self.config
        has_sliding_window = any(layer.sliding_window != NO_WINDOW for layer in config.layers)
        has_experts = config.moe.num_experts > 0
        return ModelShape(
            self._dtype,
            config.num_heads,
            config.num_kv_heads,
            config.head_dim,
            config.vocab_size,
            has_sliding_window,
            has_experts,
        )

    @property
    def bytes_per_weight(self) -> float:
        if self.bits is None:
            return self._dtype.itemsize
        return self.bits / 8 + _SCALE_BYTES / GROUP_SIZE

    @property
    def weight_bytes(self) -> int:
        """An estimate of the memory that the loaded weights take."""
        overhead = _INT4_OVERHEAD if self.bits == 4 else 1
        return int(Checkpoint(self.folder).num_parameters * self.bytes_per_weight * overhead)

    @property
    def kv_bytes_per_token(self) -> int:
        """The size of one token's keys and values in the KV cache."""
        return self.config.kv_elements_per_token * self._dtype.itemsize

    def load(
        self, kernels: Kernels, max_seq_len: int, description: str = "Loading weights", target: Decoder | None = None
    ) -> Decoder:
        """`max_seq_len` is the longest sequence that will be run. It sizes the RoPE table and changes no value.

        `description` labels the progress bar. With `target`, the result is a self-draft copy of that model.
        """
        with Checkpoint(self.folder, description) as checkpoint:
            return Decoder(self.config, checkpoint, kernels, self._dtype, max_seq_len, self.bits, target)
