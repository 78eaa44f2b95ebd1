"""Panels of one style at fixed places. A layout engine would draw every figure twice."""

import io
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any

lazy from matplotlib import dates, rc_context
lazy from matplotlib.figure import Figure

WIDTH = 10.0  # inches, like every length here
INK, RULE, PRIOR, POSTERIOR = "#1c2530", "#c5ccd3", "#d9822b", "#1f6fb2"
FONT_SIZE = 9
MOST_SHAPES = 300  # more points than this are saved as pixels
LONGEST_LABEL = 36

_saving = threading.Lock()  # Matplotlib's settings are global


def label(value: Any, longest: int = LONGEST_LABEL) -> str:
    """Return a user's label as a short line that Matplotlib does not take for mathematics."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value))
    return (text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")


def panels(
    count: int, columns: int, height: float, left: float = 0.75, below: float = 0.55, right: float = 0.15
) -> tuple[Figure, list[Any]]:
    """Return a figure with rows of panels, each `height` high and with these margins, under a strip for a legend."""
    columns, above, strip = min(columns, count), 0.28, 0.25
    width, step = WIDTH / columns, height + above + below
    total = strip + step * -(-count // columns)
    figure, made = Figure((WIDTH, total)), []
    for row, column in (divmod(k, columns) for k in range(count)):
        bottom = total - strip - step * (row + 1) + below
        box = (column * width + left) / WIDTH, bottom / total, (width - left - right) / WIDTH, height / total
        axes = figure.add_axes(box)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_color(RULE)
        axes.tick_params(labelsize=FONT_SIZE - 1, color=RULE, labelcolor=INK, length=3)
        axes.locator_params(nbins=4)
        # A label without a place costs a measurement of every tick.
        axes.xaxis.set_label_coords(0.5, -0.27 / height)
        axes.yaxis.set_label_coords(-0.55 / (width - left - right), 0.5)
        made.append(axes)
    return figure, made


def describe(axes: Any, title: str = "", x: str = "", y: str = "") -> None:
    """Name a panel and its axes."""
    axes.set_title(label(title, 60), loc="left", y=1.0, fontsize=FONT_SIZE + 0.5, fontweight="bold", color=INK)
    axes.set_xlabel(label(x, 60), fontsize=FONT_SIZE, color=INK)
    axes.set_ylabel(label(y), fontsize=FONT_SIZE, color=INK)


def legend(figure: Figure) -> None:
    """Explain each labelled mark once, above the panels."""
    found = {name: mark for axes in figure.axes for mark, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    options = {"ncols": len(found), "frameon": False, "fontsize": FONT_SIZE, "borderaxespad": 0}
    figure.legend(list(found.values()), list(found), loc="upper right", **options)


def date_axis(axes: Any) -> None:
    locator = dates.AutoDateLocator(minticks=3, maxticks=7)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    axes.xaxis.get_offset_text().set_size(FONT_SIZE - 1)


def svg(draw: Callable[[], Figure]) -> bytes:
    """Draw a figure, and return it as SVG. Its text stays text, so that a browser shows every script."""
    file = io.BytesIO()
    with _saving, rc_context({"svg.fonttype": "none", "svg.hashsalt": "fipsdask"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|AutoDateLocator")
        draw().savefig(file, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return file.getvalue()
