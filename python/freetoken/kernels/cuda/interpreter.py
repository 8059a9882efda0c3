"""Running the kernels with no card, under TRITON_INTERPRET=1. That is right for float16 and float32, not bfloat16."""

from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _dot(builder: Any, a: Any, b: Any, total: Any, *options: Any) -> Any:
    left, right = (np.ascontiguousarray(each.data, total.data.dtype) for each in (a, b))
    return TensorHandle(np.einsum("ik,kj->ij", left, right) + total.data, total.dtype.scalar)


def sum_dots_in_order() -> None:
    """A tensor core treats every element of a tile alike. The BLAS that the interpreter calls for `tl.dot` does not."""
    InterpreterBuilder.create_dot = _dot
