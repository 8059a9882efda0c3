"""Runs one stage on a folder, and leaves its figures there."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmark.gpu.checkpoint import write_checkpoint
from benchmark.gpu.exactness import ask_server, check_exactness
from benchmark.gpu.size import SIZES, Size
from benchmark.gpu.steps import time_steps, time_transformers

STAGES: dict[str, Callable[[Path, Size], Mapping[str, object]]] = {
    "checkpoint": write_checkpoint,
    "exactness": check_exactness,
    "steps": time_steps,
    "transformers": time_transformers,
    "server": ask_server,
}

if __name__ == "__main__":
    name, folder, size = sys.argv[1:]
    Path(folder, f"{name}.result").write_text(json.dumps(STAGES[name](Path(folder), SIZES[size])))
