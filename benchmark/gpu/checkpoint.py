"""The stages' models. Random weights cost the same to multiply as real ones, and need no download."""

from dataclasses import replace
from pathlib import Path

from benchmark.gpu.size import DTYPE, BenchmarkSize
from benchmark.synthetic import write_model

UNRELATED_MODEL = "unrelated"  # a folder inside the target's


def write_checkpoint(folder: Path, size: BenchmarkSize) -> dict[str, int]:
    """Write the target, and a draft model that is right only by chance.

    That one tempts the planner as much as a model can: one layer makes it cheap, and peaked logits make it confident.
    Its layer has the target's shape, so that few kernels are compiled for it alone.
    """
    return {
        "parameters": write_model(folder, size, DTYPE),
        "unrelated_parameters": write_model(folder / UNRELATED_MODEL, replace(size, num_layers=1), DTYPE, seed=1),
    }
