"""Patches for Triton's interpreter (TRITON_INTERPRET=1), which runs the kernels in NumPy when there is no GPU.

Some make it behave as a GPU does, and the others make it faster. Its bfloat16 `tl.dot` is wrong even so: use float16
or float32.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_MMA_DEPTH = 16

_original_patch_lang = interpreter._patch_lang
_original_patch_lang_tensor = interpreter._patch_lang_tensor
_original_launch = interpreter.GridExecutor.__call__
_original_get_np_dtype = interpreter._get_np_dtype
_cached_get_np_dtype = cache(_original_get_np_dtype)

_modules_patched_in_this_launch: set[str] = set()


def _create_dot(builder: Any, a: Any, b: Any, acc: Any, *options: Any) -> Any:
    """A tensor core adds 16 products at a time to the accumulator, in the same order for every element of any tile.

    BLAS does not, so this uses einsum's plain loop.
    """
    num_rows, depth = a.data.shape
    lhs = np.ascontiguousarray(a.data, acc.data.dtype).reshape(num_rows, depth // _MMA_DEPTH, _MMA_DEPTH)
    rhs = np.ascontiguousarray(b.data, acc.data.dtype).reshape(depth // _MMA_DEPTH, _MMA_DEPTH, -1)
    total = acc.data
    for step_sum in np.einsum("isk,skj->sij", lhs, rhs):
        total = total + step_sum
    return interpreter.TensorHandle(total, acc.dtype.scalar)


def _create_maxnumf(builder: Any, lhs: Any, rhs: Any) -> Any:
    """On a GPU, `tl.maximum` returns the other operand when one is NaN. The interpreter's own returns NaN."""
    return builder.binary_op(lhs, rhs, np.fmax)


def _create_minnumf(builder: Any, lhs: Any, rhs: Any) -> Any:
    return builder.binary_op(lhs, rhs, np.fmin)


def _patch_lang_tensor(tensor: Any, scope: Any) -> None:
    """Triton 3.6 gets a loop bound by calling `int` on a one-element array, which recent NumPy refuses."""
    _original_patch_lang_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


def _patch_lang_once_per_launch(function: Any) -> Any:
    """The interpreter patches all of `triton.language` again at every call of a `@triton.jit` helper."""
    if function.__module__ in _modules_patched_in_this_launch:
        return None
    _modules_patched_in_this_launch.add(function.__module__)
    return _original_patch_lang(function)


def _launch(*args: Any, **kwargs: Any) -> Any:
    _modules_patched_in_this_launch.clear()
    return _original_launch(*args, **kwargs)


def _get_np_dtype(dtype: Any) -> Any:
    """The interpreter rebuilds its table of dtypes at every lookup. Only scalar dtypes are hashable."""
    if type(dtype) is tl.dtype:
        return _cached_get_np_dtype(dtype)
    return _original_get_np_dtype(dtype)


def patch_interpreter() -> None:
    # For correctness.
    interpreter.InterpreterBuilder.create_dot = _create_dot
    interpreter.InterpreterBuilder.create_maxnumf = _create_maxnumf
    interpreter.InterpreterBuilder.create_minnumf = _create_minnumf
    interpreter._patch_lang_tensor = _patch_lang_tensor

    # For speed.
    interpreter._get_np_dtype = _get_np_dtype
    interpreter._patch_lang = _patch_lang_once_per_launch
    interpreter.GridExecutor.__call__ = _launch
    # The integer overflow checks take a third of the time, and their result is used only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
