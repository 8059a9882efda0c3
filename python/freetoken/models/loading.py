"""A checkpoint, with the precision that it is to be loaded in and the memory that this will take."""

from pathlib import Path

import torch

from freetoken.errors import NotNative
from freetoken.kernels.check import ModelShape
from freetoken.kernels.interface import GROUP_SIZE, NO_WINDOW, Kernels
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config_json import load_config
from freetoken.models.decoder import Decoder

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class ModelSource:
    def __init__(
        self, folder: str | Path, dtype: str = "auto", bits: int | None = None, *, max_model_len: int | None = None
    ) -> None:
        self.max_model_len = max_model_len
        self.folder = Path(folder)
        self.config = config = load_config(self.folder)
        if any(self.folder.glob("pytorch_model*.bin")) and not any(self.folder.glob("model*.safetensors")):
            raise NotNative("its weights are not in safetensors files")
        self.dtype_name = dtype if dtype != "auto" else config.dtype if config.dtype in _DTYPES else "float32"
        self.bits = bits
        self._dtype = _DTYPES[self.dtype_name]

    @property
    def shape(self) -> ModelShape:
        c, windowed = self.config, any(layer.window != NO_WINDOW for layer in self.config.layers)
        return ModelShape(self._dtype, c.heads, c.kv_heads, c.head_dim, c.vocab_size, windowed, c.experts.total > 0)

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + 2 / GROUP_SIZE if self.bits else self._dtype.itemsize

    @property
    def weight_bytes(self) -> int:
        """At 4 bits, with a fifth more for what stays at 8."""
        return int(Checkpoint(self.folder).parameters * self.bytes_per_weight * (1.2 if self.bits == 4 else 1))

    @property
    def token_bytes(self) -> int:
        return self.config.cached_values * self._dtype.itemsize

    def load(
        self, kernels: Kernels, context: int, doing: str = "Loading weights", original: Decoder | None = None
    ) -> Decoder:
        with Checkpoint(self.folder, doing) as checkpoint:
            return Decoder(self.config, checkpoint, kernels, self._dtype, context, self.bits, original)
