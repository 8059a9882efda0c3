"""Draw the README's chart: `freetoken bench --json ... | python -m benchmark.chart TITLE > docs/speed.svg`."""

import argparse
import json
import sys
from xml.etree.ElementTree import Element, SubElement, indent, tostring

_COLOURS = ("#0b7a5c", "#8fcdb9", "#8a8f98", "#c9a227", "#5b7fc7")
_WIDTH, _LEFT, _TOP, _BAR, _GAP = 720, 90, 66, 15, 12


def draw(title: str, rates: dict[str, dict[str, float]]) -> Element:
    """Bars of tok/s by server and then task, grouped by task."""
    tasks = list(next(iter(rates.values())))
    group = len(rates) * _BAR + _GAP
    scale = (_WIDTH - _LEFT - 50) / max(rate for each in rates.values() for rate in each.values())
    height = _TOP + len(tasks) * group
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {height}", width=str(_WIDTH))
    svg.set("style", "font: 12px sans-serif; fill: #24292f")

    def add(tag: str, text: str | None = None, **attributes: float | str) -> None:
        values = {name: value if isinstance(value, str) else f"{value:.0f}" for name, value in attributes.items()}
        SubElement(svg, tag, values).text = text

    add("rect", width=_WIDTH, height=height, fill="white")
    add("text", title, x=12, y=22, style="font-size: 14px; font-weight: bold")
    for row, task in enumerate(tasks):
        add("text", task, x=12, y=_TOP + row * group + (group - _GAP) / 2 + 4)
    for index, (server, by_task) in enumerate(rates.items()):
        colour, legend = _COLOURS[index % len(_COLOURS)], _LEFT + index * (_WIDTH - _LEFT) / len(rates)
        add("rect", x=legend, y=38, width=12, height=12, fill=colour)
        add("text", server, x=legend + 17, y=48)
        for row, task in enumerate(tasks):
            top, rate = _TOP + row * group + index * _BAR, by_task.get(task, 0)
            add("rect", x=_LEFT, y=top, width=rate * scale, height=_BAR - 2, fill=colour)
            add("text", f"{rate:.0f}", x=_LEFT + rate * scale + 5, y=top + 11)
    indent(svg)
    return svg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("title")
    title, results = parser.parse_args().title, json.load(sys.stdin)["results"]
    if not (rates := {each["server"]: each["decode_tok_s_by_task"] for each in results if each["concurrency"] == 1}):
        parser.error("the results have no run with --concurrency 1")
    print(tostring(draw(title, rates), encoding="unicode"))


if __name__ == "__main__":
    main()
