"""A pytest plugin for `make sanitize`: the kernels are the instrumented build, and each buffer has its own bounds."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

NAME = "freetoken.kernels._native"

(path,) = Path(sys.prefix, "sanitized", "freetoken", "kernels").glob("_native*.so")
assert b"__asan_report" in path.read_bytes()
assert NAME not in sys.modules
spec = importlib.util.spec_from_file_location(NAME, path)
sys.modules[NAME] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])

cpu = importlib.import_module("freetoken.kernels.cpu")
assert cpu._native.__file__ == str(path)
cpu._Arena.take = lambda arena, size: np.zeros(size, np.uint8)  # the sanitizer cannot see within a shared slab
