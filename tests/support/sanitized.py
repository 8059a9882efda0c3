"""A pytest plugin for `make sanitize`, which swaps the extension for its AddressSanitizer build."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

MODULE_NAME = "freetoken.kernels._native"

(path,) = Path(sys.prefix, "sanitized", "freetoken", "kernels").glob("_native*.so")
assert b"__asan_report" in path.read_bytes(), "the extension was built without AddressSanitizer"
assert MODULE_NAME not in sys.modules, "the ordinary extension is already loaded"
spec = importlib.util.spec_from_file_location(MODULE_NAME, path)
sys.modules[MODULE_NAME] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[MODULE_NAME])

cpu = importlib.import_module("freetoken.kernels.cpu")
assert cpu._native.__file__ == str(path)

# The sanitizer cannot see an overrun from one buffer of the arena into the next, so each gets its own allocation.
assert hasattr(cpu._Arena, "allocate")
cpu._Arena.allocate = lambda arena, num_bytes: np.zeros(num_bytes, np.uint8)
