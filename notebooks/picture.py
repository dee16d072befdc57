"""Draws an algorithm as rows of cells, with arrows from each row to the next."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.patches import Rectangle

_COLOURS = ("#cfe2f6", "#fde0bd", "#cdebcd", "#ead7f0")
_PLAIN, _WIDTH, _WIDEST_CELL, _HEIGHT = "#f1f1f1", 8, 2.6, 0.42


class Row(NamedTuple):
    label: str
    cells: Sequence[object]
    colours: Sequence[int | None] = ()  # for each cell, a number from 0 to 3 or none
    arrows: Iterable[tuple[int, int]] = ()  # from a cell of the row above to one of this


def draw(*rows: Row) -> None:
    _, axes = plt.subplots(figsize=(9, 0.75 * len(rows)), layout="constrained")
    above: list[float] = []
    for depth, (label, cells, colours, arrows) in enumerate(rows):
        width = min(_WIDTH / len(cells), _WIDEST_CELL)
        centres = [(at + 0.5 - len(cells) / 2) * width for at in range(len(cells))]
        axes.text(-_WIDTH / 2 - 0.15, depth, label, ha="right", va="center", fontsize=9, color="0.3")
        for x, cell, colour in zip(centres, cells, colours or [None] * len(cells), strict=True):
            corner, fill = (x - width / 2, depth - _HEIGHT / 2), _PLAIN if colour is None else _COLOURS[colour]
            axes.add_patch(Rectangle(corner, width, _HEIGHT, facecolor=fill, edgecolor="white", linewidth=3))
            axes.text(x, depth, str(cell), ha="center", va="center", fontsize=9, color="0.1")
        for source, target in arrows:
            ends = (centres[target], depth - _HEIGHT / 2), (above[source], depth - 1 + _HEIGHT / 2)
            axes.annotate("", *ends, arrowprops={"arrowstyle": "->", "color": "0.5", "shrinkA": 0, "shrinkB": 0})
        above = centres
    axes.set(xlim=(-_WIDTH / 2 - 2.2, _WIDTH / 2), ylim=(len(rows) - 0.6, -0.4))
    axes.set_axis_off()
    plt.show()
