"""The entry point for loading a draft head, as `ModelSource` is for a whole model."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch

from freetoken.errors import NeedsTransformers, StartupError
from freetoken.kernels.check import ModelShape
from freetoken.kernels.interface import Kernels
from freetoken.kernels.step import Backend
from freetoken.kv_cache import PAGE_SIZE
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig
from freetoken.models.decoder import Decoder
from freetoken.models.families.parts import HfConfig
from freetoken.models.heads.assistant import Assistant, AssistantConfig
from freetoken.models.heads.base import DraftHead, HeadLoader
from freetoken.models.heads.config import HeadConfig, check_same
from freetoken.models.heads.dflash import DFlash, DFlashConfig
from freetoken.models.heads.eagle3 import Eagle3, Eagle3Config
from freetoken.models.heads.mtp import MTP_TENSOR, Mtp, MtpConfig
from freetoken.models.hf_config import DRAFT_HEAD
from freetoken.models.load_config import load_config
from freetoken.models.loading import DryRun, ModelSource, model_shape
from freetoken.models.packer import Footprint, Packer
from freetoken.models.progress import loading_progress
from freetoken.models.recipes import RecipeName
from freetoken.models.weights import WeightLoader

# By name.
HEADS: dict[str, tuple[type[HeadConfig], Callable[[Any, HeadLoader], DraftHead]]] = {
    "mtp": (MtpConfig, Mtp),
    "eagle3": (Eagle3Config, Eagle3),
    "dflash": (DFlashConfig, DFlash),
    "assistant": (AssistantConfig, Assistant),
}

# A head's layers are read as a whole model's, which these keys would stop. Each head then applies them itself.
_AS_A_WHOLE_MODEL = {"architectures": None, "is_causal": True, "num_kv_shared_layers": 0}


def head_recipe(target: ModelSource) -> RecipeName | None:
    """A head is no more precise than its target, or it would be a large part of each step."""
    return "int8" if target.footprint.has_8_bits else "int4"


class HeadSource:
    """A head and the target that it drafts for. The constructor refuses a head that does not fit or cannot load."""

    def __init__(self, name: str, config: HeadConfig, checkpoint: Checkpoint, target: ModelSource) -> None:
        self.name = name
        self.head_config = config
        self.config = config.model
        self.kv_dtype = target.kv_dtype
        self._checkpoint = checkpoint
        self._target = target
        dry_run = self._load(DryRun(torch.device("cpu")), target.dry_run, None, lambda num_weights: None)
        self.footprint: Footprint = dry_run.packer.footprint

    @classmethod
    def within(cls, target: ModelSource) -> "HeadSource | None":
        """The MTP head in the target's own checkpoint, if it has one."""
        if MTP_TENSOR not in target.checkpoint:
            return None
        config = _read_config("mtp", target.folder, target.hf_config, lambda: target.config, target)
        return cls("mtp", config, target.checkpoint, target)

    @classmethod
    def open(cls, folder: Path, hf_config: HfConfig, target: ModelSource, max_model_len: int | None) -> "HeadSource":
        """`hf_config` is the head's, from `read_hf_configs`."""
        name = hf_config[DRAFT_HEAD]
        config = _read_config(
            name, folder, hf_config, lambda: load_config(folder, hf_config | _AS_A_WHOLE_MODEL, max_model_len), target
        )
        check_same("the vocabulary's size", config.model.vocab_size, target.config.vocab_size)
        checkpoint = Checkpoint.open(folder, hf_config).renamed("midlayer.", "layers.0.")
        return cls(name, config, checkpoint, target)

    @property
    def shape(self) -> ModelShape:
        return model_shape(self.config, self.footprint, self._target.dtype, self.kv_dtype)

    @cached_property
    def cache_bytes_per_token(self) -> int:
        """What it adds to the target's "full" group."""
        state_bytes = self.head_config.state_size * torch.float32.itemsize
        return self.config.kv_bytes_per_token(self.kv_dtype, "full") + -(-state_bytes // PAGE_SIZE)

    def load(self, kernels: Backend, target: Decoder, target_caches: list[Any], num_pages: int) -> DraftHead:
        """From now on the head takes part in the target's passes."""
        # The vocabulary is cut into ranges only where a few more kernel calls cost nothing.
        target_bytes = None
        if not kernels.asynchronous:
            target_bytes = target.config.num_active_params * self._target.footprint.bytes_per_active_weight
        with loading_progress(f"Loading the {self.name} head", self.footprint.num_weights) as advance:
            head = self._load(kernels, target, target_bytes, advance)
        head.allocate_caches(target_caches, num_pages, self.kv_dtype)
        target.draft_head = head
        return head

    def _load(
        self, kernels: Kernels, target: Decoder, target_bytes: float | None, on_packed: Callable[[int], None]
    ) -> DraftHead:
        config = self.config
        packer = Packer(kernels, target.dtype, False, head_recipe(self._target), len(config.layers), on_packed)
        weights = WeightLoader(
            self._checkpoint,
            packer,
            target.max_seq_len,  # a head's own limit is only the length that it was trained on
            config.rms_norm_eps,
            config.norm_weight_offset,
            target.cos_sin_caches,
            self.head_config.weights_prefix,
        )
        _, head_class = HEADS[self.name]
        return head_class(self.head_config, HeadLoader(weights, target, target_bytes))


def _read_config(
    name: str, path: Path, hf_config: HfConfig, read_layers: Callable[[], ModelConfig], target: ModelSource
) -> HeadConfig:
    config_class, _ = HEADS[name]
    try:
        return config_class.read(hf_config, read_layers(), target.config)
    except (NeedsTransformers, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"cannot run the {name} head in {path}: {error}") from error
