"""Running the kernels with no card, under TRITON_INTERPRET=1. That is right for float16 and float32, not bfloat16."""

from dataclasses import replace
from functools import cache, partialmethod
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_patch_tensor = interpreter._patch_lang_tensor
_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_numpy_type = interpreter._get_np_dtype
_cached_numpy_type = cache(_numpy_type)
_patched_for: set[str] = set()  # modules, during this launch


def _dot(builder: Any, a: Any, b: Any, total: Any, *options: Any) -> Any:
    """A tensor core treats every element of a tile alike. The BLAS that the interpreter would call does not."""
    left, right = (np.ascontiguousarray(each.data, total.data.dtype) for each in (a, b))
    return interpreter.TensorHandle(np.einsum("ik,kj->ij", left, right) + total.data, total.dtype.scalar)


def _patch_tensor_and_index(tensor: Any, scope: Any) -> None:
    """Triton 3.6 makes a loop's bound by `int` of an array, which newer NumPy refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


def _patch_language_once(function: Any) -> Any:
    """The interpreter would go through the whole language again at each call of a helper."""
    if function.__module__ in _patched_for:
        return None
    _patched_for.add(function.__module__)
    return _patch_language(function)


def _launch_afresh(*args: Any, **kwargs: Any) -> Any:
    _patched_for.clear()
    return _launch(*args, **kwargs)


def _numpy_type_once(kind: Any) -> Any:
    """The interpreter builds its table of types for each question. Only scalar types can be hashed."""
    return _cached_numpy_type(kind) if type(kind) is tl.dtype else _numpy_type(kind)


def mend_interpreter() -> None:
    interpreter._get_np_dtype = _numpy_type_once
    interpreter.InterpreterBuilder.create_dot = _dot
    # On a GPU, tl.maximum and tl.minimum return the other operand when one is NaN. The interpreter returns NaN.
    interpreter.InterpreterBuilder.create_maxnumf = partialmethod(interpreter.InterpreterBuilder.binary_op, op=np.fmax)
    interpreter.InterpreterBuilder.create_minnumf = partialmethod(interpreter.InterpreterBuilder.binary_op, op=np.fmin)
    interpreter._patch_lang_tensor = _patch_tensor_and_index
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_language_once, _launch_afresh
    # Outside debug mode the verdict of an overflow check is thrown away, after taking a third of the time.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
