"""The entry point for loading a model that the decoder runs."""

from pathlib import Path
from typing import Any

import torch

from freetoken.errors import NeedsTransformers
from freetoken.kernels.check import AttentionShape, ModelShape
from freetoken.kernels.interface import GROUP_SIZE, NO_WINDOW, Kernels
from freetoken.kv_cache.sequence import CacheGroupName
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.decoder import Decoder
from freetoken.models.hf_config import read_hf_config
from freetoken.models.layers.moe import MoeConfig
from freetoken.models.layers.parallel_moe import ParallelMoeConfig
from freetoken.models.load_config import load_config

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SCALE_BYTES = 2  # each group of quantized weights has one 16-bit scale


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
        self.dtype = _DTYPES[dtype]

    @property
    def shape(self) -> ModelShape:
        config = self.config
        attention_shapes = {
            AttentionShape(
                layer.num_heads, layer.num_kv_heads, layer.head_dim, layer.sliding_window != NO_WINDOW, layer.has_sinks
            )
            for layer in config.attention_layers
        }
        return ModelShape(
            self.dtype,
            config.vocab_size,
            tuple(sorted(attention_shapes)),
            experts=any(isinstance(block, MoeConfig | ParallelMoeConfig) for block in config.blocks),
            delta_net=config.recurrent_layers[0].shape if config.recurrent_layers else None,
        )

    @property
    def bytes_per_weight(self) -> float:
        return self.dtype.itemsize if self.bits is None else _bytes_per_weight(self.bits)

    def num_params(self, is_self_draft: bool = False) -> int:
        """In the matrices that are loaded, and so not in a checkpoint's vision tower or draft head."""
        config = self.config
        num_params = sum(block.num_params for block in config.blocks)
        if is_self_draft or not config.tie_word_embeddings:
            num_params += config.vocab_size * config.hidden_size
        return num_params if is_self_draft else num_params + config.num_embedding_params

    @property
    def weight_bytes(self) -> int:
        """An estimate of the memory that the loaded weights take."""
        if self.bits != 4:
            return int(self.num_params() * self.bytes_per_weight)
        config = self.config
        inner_params = sum(block.num_params for layer in config.layers[1:-1] for block in layer.blocks)
        return int(inner_params * self.bytes_per_weight + (self.num_params() - inner_params) * _bytes_per_weight(8))

    @property
    def self_draft_bytes(self) -> int:
        """Likewise as a self-draft copy, which shares its target's embeddings and has a 4-bit head."""
        config = self.config
        outer_layers = {0: config.layers[0], len(config.layers) - 1: config.layers[-1]}.values()
        outer_params = sum(block.num_params for layer in outer_layers for block in layer.blocks)
        other_params = self.num_params(is_self_draft=True) - outer_params
        return int(other_params * _bytes_per_weight(4) + outer_params * _bytes_per_weight(8))

    def kv_bytes_per_token(self, *groups: CacheGroupName) -> int:
        """The size of one token's keys and values in these groups of the cache."""
        return sum(self.config.kv_elements_per_token(group) for group in groups) * self.dtype.itemsize

    @property
    def state_slot_bytes(self) -> int:
        """The size of one sequence's recurrent states with their rings, or of one snapshot."""
        return sum(layer.shape.slot_bytes for layer in self.config.recurrent_layers)

    def load(
        self, kernels: Kernels, max_seq_len: int, description: str = "Loading weights", target: Decoder | None = None
    ) -> Decoder:
        """`max_seq_len` is the longest sequence that will be run. It sizes the RoPE table and changes no value.

        `description` labels the progress bar. With `target`, the result is a self-draft copy of that model.
        """
        # Quantizing would turn a NaN into a number. A self-draft's weights are its target's, which shows any NaN.
        must_be_finite = self.bits is not None and target is None
        with Checkpoint(self.folder, description, self.num_params(target is not None), must_be_finite) as checkpoint:
            return Decoder(self.config, checkpoint, kernels, self.dtype, max_seq_len, self.bits, target)


def _bytes_per_weight(bits: int) -> float:
    return bits / 8 + _SCALE_BYTES / GROUP_SIZE
