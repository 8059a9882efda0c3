"""`python -m benchmark.gpu.stages STAGE MODEL_FOLDER SIZE`: run one stage, and write its figures to the folder."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmark.gpu.checkpoint import write_checkpoint
from benchmark.gpu.exactness import ask_server, check_exactness
from benchmark.gpu.size import SIZES, BenchmarkSize
from benchmark.gpu.steps import time_steps, time_transformers

STAGES: dict[str, Callable[[Path, BenchmarkSize], Mapping[str, object]]] = {
    "checkpoint": write_checkpoint,
    "exactness": check_exactness,
    "steps": time_steps,
    "transformers": time_transformers,
    "server": ask_server,
}

if __name__ == "__main__":
    stage_name, model_folder, size_name = sys.argv[1:]
    figures = STAGES[stage_name](Path(model_folder), SIZES[size_name])
    Path(model_folder, f"{stage_name}.result").write_text(json.dumps(figures))
