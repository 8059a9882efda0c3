"""The goals for an H100 or H200, and how the stages' figures compare with them."""

import operator
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}
_VERDICTS = {True: "met", False: "MISSED", None: ""}


class Goal(NamedTuple):
    figure: str  # its path in the report's stages
    comparison: str
    bound: float


GOALS = {
    # No flags, against drafts off.
    "1 stream": Goal("serving.no_flags.one_stream.vs_drafts_off", ">=", 1.4),
    "1 stream, sampled": Goal("serving.no_flags.one_stream_sampled.vs_drafts_off", ">=", 1.4),
    "8 streams": Goal("serving.no_flags.few_streams.vs_drafts_off", ">=", 0.97),
    "32 streams": Goal("serving.no_flags.many_streams.vs_drafts_off", ">=", 0.97),
    "256 streams": Goal("serving.no_flags.most_streams.vs_drafts_off", ">=", 0.97),
    "32,000-token prompt": Goal("serving.no_flags.long_prompt.vs_drafts_off", ">=", 0.97),
    # Drafts that are never right, against drafts off.
    "wrong drafts, 1 stream": Goal("serving.wrong_drafts.one_stream.vs_drafts_off", ">=", 0.97),
    "wrong drafts, 1 stream, sampled": Goal("serving.wrong_drafts.one_stream_sampled.vs_drafts_off", ">=", 0.97),
    "wrong drafts, 8 streams": Goal("serving.wrong_drafts.few_streams.vs_drafts_off", ">=", 0.97),
    "wrong drafts, 32 streams": Goal("serving.wrong_drafts.many_streams.vs_drafts_off", ">=", 0.97),
    "wrong drafts, 256 streams": Goal("serving.wrong_drafts.most_streams.vs_drafts_off", ">=", 0.97),
    "wrong drafts, 32,000-token prompt": Goal("serving.wrong_drafts.long_prompt.vs_drafts_off", ">=", 0.97),
    # The host's work, with no flags.
    "GPU idle share at 256 streams": Goal("serving.no_flags.most_streams.gpu_idle_share", "<", 0.1),
    "logprobs at 32 streams": Goal("serving.no_flags.logprobs.vs_plain", ">=", 0.9),
    "penalties at 32 streams": Goal("serving.no_flags.penalties.vs_plain", ">=", 0.9),
    # The kernels.
    "one-row step of the self-draft, ms": Goal("steps.quantized_step_ms.self-draft", "<=", 2.7),
    "decode, share of the copy rate": Goal("steps.decode_share_of_copy_rate", ">=", 0.86),
    "prefill, share of cuBLAS": Goal("steps.prefill_share_of_cublas", ">=", 0.75),
}


def check_goals(stages: dict[str, Any], judge: bool) -> dict[str, dict[str, Any]]:
    """`met` is None for a figure that has not been measured, and for all of them without `judge`."""
    outcomes = {}
    for name, goal in GOALS.items():
        *path, key = goal.figure.split(".")
        figures = stages
        for part in path:
            figures = figures.get(part, {})
        value = figures.get(key)
        outcomes[name] = {
            "value": value,
            "goal": f"{goal.comparison} {goal.bound}",
            "met": _COMPARISONS[goal.comparison](value, goal.bound) if judge and value is not None else None,
            "acceptance": f"{figures['accepted']}/{figures['drafted']}" if "drafted" in figures else None,
        }
    return outcomes


def print_goals(outcomes: dict[str, dict[str, Any]]) -> None:
    table = Table("", "measured", "goal", "", "accepted/drafted", box=None)
    for name, outcome in outcomes.items():
        value = "none" if outcome["value"] is None else f"{outcome['value']:.3f}"
        table.add_row(name, value, outcome["goal"], _VERDICTS[outcome["met"]], outcome["acceptance"])
    Console(width=120).print(table)
