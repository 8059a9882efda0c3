"""The fallback for models that our decoder cannot run: transformers runs them, one sequence at a time.

Each sequence has a cache of the model's own kind. The scheduler's pages then only ration the number of tokens.
"""

import contextlib
import inspect
import logging
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from freetoken.errors import StartupError, explain_loading
from freetoken.kv_cache.sequence import TokenSpan
from freetoken.models.checkpoint import Checkpoint
from freetoken.runtime.host import host_memory
from freetoken.runtime.logs import log_failure

log = logging.getLogger(__name__)

# Model classes differ in what they call these.
_CACHE_ARGUMENT_NAMES = ("cache", "past_key_values", "cache_params", "state")
_MAX_LEN_CONFIG_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length")
_DEFAULT_MAX_LEN = 32768  # for a model whose config names none


@dataclass
class _SequenceState:
    token_ids: list[int] = field(default_factory=list)
    cache_kwargs: dict[str, Any] = field(default_factory=dict)  # empty, or a cache that holds all those tokens


class TransformersRunner:
    def __init__(self, folder: Path, dtype: str, device: torch.device, trust_remote_code: bool) -> None:
        self._model = _load_model(folder, dtype, device, trust_remote_code)
        self._forward_parameters = inspect.signature(self._model.forward).parameters
        # By the request's uid, and then by the sequence's index in it.
        self._states: defaultdict[int, defaultdict[int, _SequenceState]] = defaultdict(
            lambda: defaultdict(_SequenceState)
        )

        config = self._model.config.get_text_config()
        self.dtype_name = str(self._model.dtype).removeprefix("torch.")
        self.max_model_len = _max_model_len(config)
        self.kv_bytes_per_token: int = _kv_elements_per_token(config) * self._model.dtype.itemsize

        # A trial pass shows the size of the vocabulary and the kind of cache. An unknown kind counts as recurrent.
        self._is_recurrent = True
        trial = _SequenceState()
        with _explain_failure(folder):
            self.vocab_size = self._extend(trial, [0], num_logits=1).shape[1]
        cache = next(iter(trial.cache_kwargs.values()), None)
        self._is_recurrent = any(getattr(cache, "is_linear", [True]))

    def forward(self, spans: list[TokenSpan]) -> list[Tensor]:
        return [self._forward_span(span) for span in spans]

    def copy_page(self, source: int, target: int) -> None:
        raise AssertionError("the scheduler copies no pages when prefix caching is off")

    def free(self, uid: int) -> None:
        self._states.pop(uid, None)

    def _forward_span(self, span: TokenSpan) -> Tensor:
        """If the model fails on a sequence, as by running out of memory, NaN logits end that request alone."""
        uid, sequence_index = span.owner
        state = self._states[uid][sequence_index]
        try:
            return self._extend(state, span.token_ids, span.num_logits)
        except Exception as error:
            log_failure(log, "The model failed on a sequence", error)
            state.cache_kwargs = {}
            return torch.full((span.num_logits, self.vocab_size), torch.nan, device=self._model.device)

    @torch.no_grad()
    def _extend(self, state: _SequenceState, token_ids: list[int], num_logits: int) -> Tensor:
        state.token_ids += token_ids
        # A recurrent layer may accept only what `generate` gives it: a whole prompt, or a single token after that.
        # So chunks of a prefill are collected until logits are needed, and then run from the start.
        if self._is_recurrent and (len(token_ids) > 1 or not state.cache_kwargs):
            state.cache_kwargs = {}
            if num_logits == 0:
                return torch.empty(0, self.vocab_size)

        new_ids = token_ids if state.cache_kwargs else state.token_ids
        input_ids = torch.tensor([new_ids], device=self._model.device)
        positions = torch.arange(len(state.token_ids) - len(new_ids), len(state.token_ids), device=input_ids.device)
        optional_kwargs = {"logits_to_keep": max(num_logits, 1), "position_ids": positions[None]}
        kwargs = {name: value for name, value in optional_kwargs.items() if name in self._forward_parameters}
        output = self._model(input_ids, use_cache=True, **state.cache_kwargs, **kwargs)

        cache_name = next((name for name in _CACHE_ARGUMENT_NAMES if name in output), None)
        state.cache_kwargs = {cache_name: output[cache_name]} if cache_name else {}
        logits: Tensor = output.logits[0]
        return logits[len(logits) - num_logits :].float().contiguous()


def _load_model(folder: Path, dtype: str, device: torch.device, trust_remote_code: bool) -> Any:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if any(folder.glob("model*.safetensors")):
        min_bytes = 2 * Checkpoint(folder).parameters  # reading this also names a file that is missing or truncated
        missing_bytes = min_bytes - host_memory()
        if device.type == "cpu" and missing_bytes > 0:
            raise StartupError(f"not enough memory for the weights: {missing_bytes / 1e9:.1f} GB short")
    with _explain_failure(folder):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    model, loading_info = loaded
    missing_keys = loading_info["missing_keys"]
    if missing_keys:  # transformers has filled them with random numbers
        raise StartupError(f"the checkpoint has no tensor {min(missing_keys)}, which a causal language model needs")
    return model.to(device)


def _max_model_len(config: Any) -> int:
    for key in _MAX_LEN_CONFIG_KEYS:
        max_len: int | None = getattr(config, key, None)
        if not max_len:
            continue
        if max_len < 0:  # XLNet
            raise StartupError(f"{config.model_type} is not supported: it does not simply read from left to right")
        return max_len
    return _DEFAULT_MAX_LEN


def _kv_elements_per_token(config: Any) -> int:
    """An estimate, as if every layer were ordinary attention."""
    num_kv_heads = getattr(config, "num_key_value_heads", None)
    kv_fraction = num_kv_heads / config.num_attention_heads if isinstance(num_kv_heads, int) and num_kv_heads else 1
    return int(2 * config.num_hidden_layers * config.hidden_size * kv_fraction)


@contextlib.contextmanager
def _explain_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the type depends on the model, and on which file is missing or damaged
        raise explain_loading(f"the model in {folder}", error) from error
