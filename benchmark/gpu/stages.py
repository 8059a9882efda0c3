"""`python -m benchmark.gpu.stages STAGE MODEL_FOLDER SIZE`: run one stage, and write its figures to the folder."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmark.gpu.checkpoint import write_checkpoint
from benchmark.gpu.exactness import check_exactness
from benchmark.gpu.formats import time_formats
from benchmark.gpu.serving import measure_serving
from benchmark.gpu.size import SIZES, BenchmarkSize
from benchmark.gpu.steps import time_steps, time_transformers

Figures = Mapping[str, object]

# A stage returns its figures. A long one instead yields them again as they grow, so that a time-out loses few.
STAGES: dict[str, Callable[[Path, BenchmarkSize], Figures | Iterator[Figures]]] = {
    "checkpoint": write_checkpoint,
    "exactness": check_exactness,
    "steps": time_steps,
    "serving": measure_serving,
    "formats": time_formats,
    "transformers": time_transformers,
}


def _write_figures(path: Path, figures: Figures) -> None:
    """By renaming, since this process may be killed at any moment."""
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(figures))
    temporary_path.replace(path)


if __name__ == "__main__":
    stage_name, model_folder, size_name = sys.argv[1:]
    result = STAGES[stage_name](Path(model_folder), SIZES[size_name])
    for figures in result if isinstance(result, Iterator) else [result]:
        _write_figures(Path(model_folder, f"{stage_name}.result"), figures)
