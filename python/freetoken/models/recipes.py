"""Which format each matrix gets when a model is quantized as it loads."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from freetoken.kernels.weight_formats import INT4, INT8, Q4_K, Q5_0, Q5_K, Q6_K, WeightFormat

RecipeName = Literal["int8", "int4", "self-draft"]


class MatrixPlace(NamedTuple):
    module: str  # the last part of its name, such as "v_proj"
    layer: int | None  # None for the embeddings and the LM head
    num_layers: int
    num_inputs: int

    @classmethod
    def of(cls, tensor_name: str, num_layers: int, num_inputs: int) -> "MatrixPlace":
        layer = re.search(r"\blayers\.(\d+)\.", tensor_name)
        module = tensor_name.removesuffix(".weight").rpartition(".")[2]
        return cls(module, int(layer[1]) if layer else None, num_layers, num_inputs)

    @property
    def is_in_outer_layer(self) -> bool:
        return self.layer in (0, self.num_layers - 1)


def _self_draft(place: MatrixPlace) -> WeightFormat:
    """The format that is quickest to make and to run. 4 bits cost the most accuracy in the first and last layers."""
    return INT8 if place.is_in_outer_layer else INT4


def _int4(place: MatrixPlace) -> WeightFormat:
    """A mix of the size of llama.cpp's Q4_K_M. The head, the values and the MLP's output lose the most at 4 bits."""
    has_whole_blocks = place.num_inputs % Q4_K.block_size == 0
    has_values = place.module in ("v_proj", "qkv_proj", "in_proj_qkv")
    if place.layer is None:
        return Q6_K if has_whole_blocks else INT8
    if not has_whole_blocks:  # without offsets and a search, it takes a fifth bit to be as accurate
        return INT8 if has_values and place.layer % 2 == 0 else Q5_0
    return Q5_K if has_values or place.module in ("down_proj", "w2") else Q4_K


RECIPES: dict[RecipeName, Callable[[MatrixPlace], WeightFormat]] = {
    "int8": lambda place: INT8,
    "int4": _int4,
    "self-draft": _self_draft,
}
