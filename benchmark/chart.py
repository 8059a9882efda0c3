"""Draw the README's chart: `freetoken bench --json ... | python -m benchmark.chart TITLE > docs/speed.svg`."""

import argparse
import json
import sys
from xml.etree.ElementTree import Element, SubElement, indent, tostring

_COLOURS = ("#0b7a5c", "#8fcdb9", "#8a8f98", "#c9a227", "#5b7fc7")

# In pixels.
_WIDTH = 720
_LEFT_MARGIN = 90  # for the tasks' names
_RIGHT_MARGIN = 50  # for the longest bar's value
_TOP_MARGIN = 66  # for the title and the legend
_BAR_HEIGHT = 15
_GROUP_GAP = 12


def draw(title: str, rates: dict[str, dict[str, float]]) -> Element:
    """Draw `rates[server][task]`, in tok/s, as horizontal bars grouped by task."""
    first_server_rates = next(iter(rates.values()))
    tasks = list(first_server_rates)
    bars_height = len(rates) * _BAR_HEIGHT
    group_height = bars_height + _GROUP_GAP
    height = _TOP_MARGIN + len(tasks) * group_height
    max_rate = max(rate for rate_by_task in rates.values() for rate in rate_by_task.values())
    pixels_per_unit = (_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN) / max_rate

    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {height}", width=str(_WIDTH))
    svg.set("style", "font: 12px sans-serif; fill: #24292f")

    def add(tag: str, text: str | None = None, **attributes: float | str) -> None:
        values = {name: value if isinstance(value, str) else f"{value:.0f}" for name, value in attributes.items()}
        SubElement(svg, tag, values).text = text

    add("rect", width=_WIDTH, height=height, fill="white")
    add("text", title, x=12, y=22, style="font-size: 14px; font-weight: bold")
    for task_index, task in enumerate(tasks):
        add("text", task, x=12, y=_TOP_MARGIN + task_index * group_height + bars_height / 2 + 4)
    for server_index, (server, rate_by_task) in enumerate(rates.items()):
        colour = _COLOURS[server_index % len(_COLOURS)]
        legend_x = _LEFT_MARGIN + server_index * (_WIDTH - _LEFT_MARGIN) / len(rates)
        add("rect", x=legend_x, y=38, width=12, height=12, fill=colour)
        add("text", server, x=legend_x + 17, y=48)
        for task_index, task in enumerate(tasks):
            rate = rate_by_task.get(task, 0)
            bar_top = _TOP_MARGIN + task_index * group_height + server_index * _BAR_HEIGHT
            bar_width = rate * pixels_per_unit
            add("rect", x=_LEFT_MARGIN, y=bar_top, width=bar_width, height=_BAR_HEIGHT - 2, fill=colour)
            add("text", f"{rate:.0f}", x=_LEFT_MARGIN + bar_width + 5, y=bar_top + 11)
    indent(svg)
    return svg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("title")
    args = parser.parse_args()
    results = json.load(sys.stdin)["results"]
    rates = {result["server"]: result["decode_tok_s_by_task"] for result in results if result["concurrency"] == 1}
    if not rates:
        parser.error("the results have no run with --concurrency 1")
    print(tostring(draw(args.title, rates), encoding="unicode"))


if __name__ == "__main__":
    main()
