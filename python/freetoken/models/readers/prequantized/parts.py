"""The tensors in which a quantized weight is stored, found by their names and checked by their types and shapes."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.lazy_matrix import Rows
from freetoken.models.readers.stored import StoredTensor

PartReader: TypeAlias = Callable[[Rows, torch.device], Tensor]

# Experts that are stacked in one tensor have no module of their own, so `down_proj_bias` stands for `down_proj.bias`.
_STACKED_NAME = re.compile(r"(.*\.experts\.(?:gate_up_proj|down_proj))(?:_(\w+))?")
# A module with any of these is quantized.
_QUANTIZED_KEY = re.compile(r"qweight|qzeros|blocks|scales|scale_inv|weight_(packed|scale\w*|global_scale|zero_point)")
# These leave the weights as they are: a bias, and whatever serves to round activations, keys and values.
_HARMLESS_KEY = re.compile(r"bias|(input|output|act|activation|q|k|v|kv)_(global_)?(scale|scale_ub|zero_point|bias)")


@dataclass(frozen=True)
class Part:
    """One stored tensor, or a view of it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]

    def expect(self, *shape: int) -> "Part":
        if self.shape != shape:
            raise self.shape_error(str(list(shape)))
        return self

    def expect_dims(self, *allowed: int) -> "Part":
        if len(self.shape) not in allowed or 0 in self.shape:
            raise self.shape_error(f"{' or '.join(map(str, allowed))} dimensions")
        return self

    def shape_error(self, expected: str) -> StartupError:
        return StartupError(f"{self.name} has shape {list(self.shape)}, but its quantization implies {expected}")

    def map(self, function: Callable[[Tensor], Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> "Part":
        return Part(self.name, shape, dtype, lambda: function(self.load()))

    def reshape(self, *shape: int) -> "Part":
        return self.map(lambda tensor: tensor.reshape(shape), shape, self.dtype)

    def view(self, dtype: torch.dtype) -> "Part":
        return self.map(lambda tensor: tensor.view(dtype), self.shape, dtype)

    def transpose(self) -> "Part":
        *stack, num_rows, num_columns = self.shape
        return replace(self, shape=(*stack, num_columns, num_rows), load=lambda: self.load().mT)

    def open(self) -> PartReader:
        """Reads it as a matrix, whose rows are all its dimensions but the last. It is loaded at the first read."""
        load_once = functools.cache(self.load)

        def read_rows(rows: Rows, device: torch.device) -> Tensor:
            tensor = load_once()
            if tensor.is_contiguous():
                return tensor.flatten(0, -2)[rows].contiguous().to(device)
            return _read_transposed(tensor if tensor.dim() == 3 else tensor[None], rows, device)

        return read_rows


@dataclass
class Module:
    """The tensors of one linear layer, embedding or stack of experts, by keys such as "weight_scale"."""

    name: str
    is_stack: bool
    tensors: dict[str, StoredTensor]  # all of the checkpoint's
    names: dict[str, str] = field(default_factory=dict)  # by key
    taken_names: set[str] = field(default_factory=set)

    @property
    def weight_name(self) -> str:
        return self.name if self.is_stack else f"{self.name}.weight"

    @property
    def is_quantized(self) -> bool:
        has_narrow_weight = "weight" in self.names and self.dtype_of("weight").itemsize == 1
        return has_narrow_weight or any(map(_QUANTIZED_KEY.fullmatch, self.names))

    def __contains__(self, key: str) -> bool:
        return key in self.names

    def dtype_of(self, key: str) -> torch.dtype:
        return self.tensors[self._name_of(key)].open().dtype

    def take(self, key: str, *dtypes: torch.dtype) -> Part:
        """The tensor must have one of these types. A stack's inputs come last, whichever way it is stored."""
        name, dtype = self._name_of(key), self.dtype_of(key)
        if dtype not in dtypes:
            found, *expected = (str(each).removeprefix("torch.") for each in (dtype, *dtypes))
            raise StartupError(f"{name} is stored as {found}, but its quantization implies {' or '.join(expected)}")
        self.taken_names.add(name)
        part = Part(name, self.tensors[name].shape, dtype, self.tensors[name].read)
        return part.transpose() if len(part.shape) == 3 and self._is_transposed_stack() else part

    def check_nothing_is_left(self) -> None:
        """A tensor that no one reads, such as a scale for the inputs or a low-rank term, may change the layer."""
        for key, name in self.names.items():
            if name not in self.taken_names and not _HARMLESS_KEY.fullmatch(key):
                raise StartupError(f"{name} may change what {self.name} computes, and is not supported")

    def _name_of(self, key: str) -> str:
        if key not in self.names:
            name = self.weight_name if key == "weight" else f"{self.name}{'_' if self.is_stack else '.'}{key}"
            raise StartupError(f"the checkpoint has no tensor {name}, which its quantization implies")
        return self.names[key]

    def _is_transposed_stack(self) -> bool:
        """Whether it is `[experts, inputs, outputs]`. Either projection may be square, but never both."""
        experts = self.name.rpartition(".")[0]
        gate_up, down = (self.tensors.get(f"{experts}.{name}") for name in ("gate_up_proj", "down_proj"))
        if not (self.is_stack and gate_up and down and len(gate_up.shape) == len(down.shape) == 3):
            return False

        def num_inputs(stack: StoredTensor) -> int:
            return stack.shape[1] * (2 if stack.open().dtype == torch.uint8 else 1)  # a byte holds two 4-bit floats

        return num_inputs(gate_up) == down.shape[2] and gate_up.shape[2] == 2 * num_inputs(down)


def group_by_module(tensors: dict[str, StoredTensor]) -> list[Module]:
    modules: dict[str, Module] = {}
    for name in tensors:
        stacked = _STACKED_NAME.fullmatch(name)
        module_name, key = (stacked[1], stacked[2] or "weight") if stacked else name.rpartition(".")[::2]
        if module_name not in modules:
            modules[module_name] = Module(module_name, bool(stacked), tensors)
        modules[module_name].names[key] = name
    # A linear layer has no children, unless a tool gave it some, such as an adapter or a rotation.
    for child in modules.values():
        parent_name, _, child_name = child.name.rpartition(".")
        if child_name and parent_name in modules:
            modules[parent_name].names |= {f"{child_name}.{key}": name for key, name in child.names.items()}
    return list(modules.values())


def row_indices(rows: Rows, num_rows: int) -> Tensor:
    return torch.arange(*rows.indices(num_rows)) if isinstance(rows, slice) else rows


def _read_transposed(stack: Tensor, rows: Rows, device: torch.device) -> Tensor:
    num_matrices, num_rows, _ = stack.shape
    if isinstance(rows, slice):
        run = range(num_matrices * num_rows)[rows]
        matrix, first = divmod(run.start, num_rows)
        if run and run[-1] // num_rows == matrix:
            # Transposing a compact copy is seven times as fast as striding through the file's long rows.
            selected = stack[matrix, first : first + run.stop - run.start : run.step]
            return selected.T.contiguous().to(device).T.contiguous()
    indices = row_indices(rows, num_matrices * num_rows)
    return stack[indices // num_rows, indices % num_rows].contiguous().to(device)
