"""transformers' `rope_parameters`, from a GGUF file's metadata and its tensors of frequency divisors."""

import math
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from freetoken.models.gguf.config_keys import ModelKeys

_DIVISORS = "rope_freqs.weight"
_SHORT_DIVISORS = "rope_factors_short.weight"
_LONG_DIVISORS = "rope_factors_long.weight"
ROPE_TENSORS = (_DIVISORS, _SHORT_DIVISORS, _LONG_DIVISORS)

DEFAULT_THETA = 10000.0
_UNROTATED = 1e20  # a pair whose frequency has a larger divisor stands still

_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}


def rope_parameters(
    keys: ModelKeys, head_dim: int, allow_partial: bool = False, truncates_yarn: bool = True
) -> dict[str, Any]:
    """`truncates_yarn` is the family's choice, which older files do not record."""
    parameters = {"rope_theta": keys.number("rope.freq_base", DEFAULT_THETA)} | _scaling(keys, truncates_yarn)
    rotary_dim = keys.size("rope.dimension_count", head_dim)
    if rotary_dim > head_dim or (rotary_dim < head_dim and not allow_partial):
        raise keys.unsupported(f"RoPE on {rotary_dim} of a head's {head_dim} dimensions")
    if allow_partial:
        parameters["partial_rotary_factor"] = _fraction(rotary_dim, head_dim)

    if any(name in keys.model.tensors for name in ROPE_TENSORS):
        if parameters["rope_type"] not in ("default", "longrope"):
            raise keys.unsupported(f"both {parameters['rope_type']} RoPE scaling and a divisor for each frequency")
        return parameters | _divided_frequencies(keys, rotary_dim // 2)
    if parameters["rope_type"] == "longrope":
        raise keys.error(f"it uses LongRoPE, and has no tensor {_LONG_DIVISORS}")
    if keys.number("rope.scaling.attn_factor", 1.0) != 1:
        raise keys.unsupported("a rope.scaling.attn_factor without LongRoPE")
    return parameters


def proportional_rope_parameters(keys: ModelKeys, head_dim: int) -> dict[str, Any]:
    """For Gemma 4's layers of full attention. The file stops the pairs that do not rotate with a huge divisor."""
    parameters = rope_parameters(keys, head_dim)
    divisors = _read_divisors(keys, _DIVISORS, head_dim // 2)
    num_rotated = divisors.count(1)
    if any(divisor < _UNROTATED for divisor in divisors[num_rotated:]):
        raise keys.unsupported(f"a {_DIVISORS} that is not proportional RoPE")
    fraction = _fraction(num_rotated, len(divisors))
    return {"rope_type": "proportional", "rope_theta": parameters["rope_theta"], "partial_rotary_factor": fraction}


def _scaling(keys: ModelKeys, truncates_yarn: bool) -> dict[str, Any]:
    scaling = keys.get("rope.scaling.type", str, "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0)) or 1.0
    if scaling == "none" or (scaling == "linear" and factor == 1):
        return {"rope_type": "default"}
    if scaling == "linear":
        return {"rope_type": "linear", "factor": factor}
    if scaling == "longrope":
        return {"rope_type": "longrope"}
    if scaling != "yarn":
        raise keys.unsupported(f"the RoPE scaling {scaling!r}")

    if keys.get("rope.scaling.yarn_ext_factor", float, 1.0) != 1:
        raise keys.unsupported("a YaRN extrapolation factor")
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_context_length(keys),
        "truncate": keys.get("rope.scaling.yarn_truncate", bool, truncates_yarn),
        **{name: keys.number(key) for name, key in _YARN_KEYS.items() if key in keys},
    }
    if mscale_all_dim := keys.number("rope.scaling.yarn_log_multiplier", 0.0):
        parameters |= {"mscale": 1.0, "mscale_all_dim": mscale_all_dim}
    return parameters


def original_context_length(keys: ModelKeys) -> int:
    return keys.count("rope.scaling.original_context_length") or keys.size("context_length")


def _divided_frequencies(keys: ModelKeys, num_pairs: int) -> dict[str, Any]:
    """Llama 3's scaling is stored as the divisors that it works out to. That is LongRoPE with one set of factors."""
    short, long = (_DIVISORS, _DIVISORS) if _DIVISORS in keys.model.tensors else (_SHORT_DIVISORS, _LONG_DIVISORS)
    if short == long and (_SHORT_DIVISORS in keys.model.tensors or _LONG_DIVISORS in keys.model.tensors):
        raise keys.unsupported(f"both {_DIVISORS} and LongRoPE's factors")
    original_length = original_context_length(keys)
    return {
        "rope_type": "longrope",
        "short_factor": _read_divisors(keys, short, num_pairs),
        "long_factor": _read_divisors(keys, long, num_pairs),
        "original_max_position_embeddings": original_length,
        "factor": keys.size("context_length") / original_length,
        "attention_factor": keys.number("rope.scaling.attn_factor", 1.0),
    }


def _read_divisors(keys: ModelKeys, name: str, num_pairs: int) -> list[float]:
    tensor = keys.model.tensors.get(name)
    if tensor is None or tensor.shape != (num_pairs,) or tensor.type != GGMLQuantizationType.F32:
        raise keys.error(f"it needs a tensor {name} of {num_pairs} float32 numbers")
    divisors: list[float] = np.fromfile(tensor.path, "<f4", num_pairs, offset=tensor.offset).tolist()
    if not all(0 < divisor < math.inf for divisor in divisors):
        raise keys.error(f"its {name} holds a number that is not positive and finite")
    return divisors


def _fraction(part: int, whole: int) -> float:
    """One that gives `part` back when it is multiplied by `whole` and rounded down, as transformers does."""
    fraction = part / whole
    return fraction if int(fraction * whole) == part else math.nextafter(fraction, 1)
