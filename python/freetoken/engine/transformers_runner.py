"""Any other causal model, run by transformers one sequence at a time, each with a cache of the model's own kind."""

import contextlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from freetoken.engine.model_runner import Span
from freetoken.errors import StartupError, explain_loading
from freetoken.kv_cache.page_pool import PagePool, Sequence
from freetoken.models.checkpoint import Checkpoint
from freetoken.runtime.host import host_memory
from freetoken.runtime.logs import log_failure

log = logging.getLogger(__name__)

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "seq_length")
_USUAL_CONTEXT = 32768  # for a model that names none


@dataclass
class _State:
    tokens: list[int] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)  # as a keyword argument; empty, or holding all the tokens


class _PrivatePool(PagePool):
    """Its pages only ration tokens, so there is nothing in them to share. A sequence goes by its first."""

    shares = False

    def __init__(self, size: int, forget: Callable[[int], object]) -> None:
        super().__init__(size)
        self._forget = forget

    def release(self, sequence: Sequence) -> None:
        if sequence.pages:
            self._forget(sequence.pages[0])
        super().release(sequence)


class Fallback:
    def __init__(self, folder: Path, dtype: str, device: torch.device, trust_remote_code: bool) -> None:
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        if any(folder.glob("model*.safetensors")):
            least = 2 * Checkpoint(folder).parameters  # which also names a file that is missing or truncated
            if device.type == "cpu" and (missing_bytes := least - host_memory()) > 0:
                raise StartupError(f"not enough memory for the weights: {missing_bytes / 1e9:.1f} GB short")
        with _explained(folder):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
            )
        self._model, report = loaded
        if missing := report["missing_keys"]:  # transformers would fill them with random numbers
            raise StartupError(f"the checkpoint has no tensor {min(missing)}, which a causal language model needs")
        self._model.to(device)
        self._parameters = inspect.signature(self._model.forward).parameters
        self._states: dict[int, _State] = {}

        config = self._model.config.get_text_config()
        self.dtype_name = str(self._model.dtype).removeprefix("torch.")
        self.context: int = next(filter(None, (getattr(config, name, 0) for name in _CONTEXT_NAMES)), _USUAL_CONTEXT)
        if self.context < 1:  # XLNet
            raise StartupError(f"{config.model_type} is not supported: it does not simply read from left to right")
        self.token_bytes: int = _cached_values(config) * self._model.dtype.itemsize
        self._recurrent, trial = True, _State()
        with _explained(folder):
            self.vocab_size = self._extend(trial, [0], 1).shape[1]
        self._recurrent = any(getattr(next(iter(trial.cache.values()), None), "is_linear", [True]))

    def new_pool(self, pages: int) -> PagePool:
        return _PrivatePool(pages, lambda page: self._states.pop(page, None))

    def __call__(self, spans: list[Span]) -> list[Tensor]:
        return [self._run(self._states.setdefault(span.pages[0], _State()), span) for span in spans]

    def copy_page(self, source: int, target: int) -> None:
        raise AssertionError("pages are not shared")

    def _run(self, state: _State, span: Span) -> Tensor:
        """If the model fails on a sequence, as by running out of memory, NaN ends that request alone."""
        try:
            return self._extend(state, span.tokens, span.logits)
        except Exception as error:
            log_failure(log, "The model failed on a sequence", error)
            state.cache = {}
            return torch.full((span.logits, self.vocab_size), torch.nan, device=self._model.device)

    @torch.no_grad()
    def _extend(self, state: _State, tokens: list[int], wanted: int) -> Tensor:
        state.tokens += tokens
        # A recurrent layer may take only a whole prompt or a single token, as `generate` gives it.
        if self._recurrent and (len(tokens) > 1 or not state.cache):
            state.cache = {}
            if not wanted:
                return torch.empty(0, self.vocab_size)
        ids = torch.tensor([tokens if state.cache else state.tokens], device=self._model.device)
        positions = torch.arange(len(state.tokens) - ids.shape[1], len(state.tokens), device=ids.device)
        offered = {"logits_to_keep": wanted or 1, "position_ids": positions[None]}
        taken = {name: value for name, value in offered.items() if name in self._parameters}
        output = self._model(ids, use_cache=True, **state.cache, **taken)
        state.cache = next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})
        logits: Tensor = output.logits[0]
        return logits[len(logits) - wanted :].float().contiguous()


def _cached_values(config: Any) -> int:
    """For each token, as if every layer were ordinary attention."""
    kv_heads = getattr(config, "num_key_value_heads", None)
    share = kv_heads / config.num_attention_heads if isinstance(kv_heads, int) and kv_heads else 1
    return int(2 * config.num_hidden_layers * config.hidden_size * share)


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the kind depends on the model, and on which file is missing or damaged
        raise explain_loading(f"the model in {folder}", error) from error
