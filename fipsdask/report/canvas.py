"""Panels of one style, placed by arithmetic for any width. A layout engine would draw every figure twice."""

import io
import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

lazy from matplotlib import dates, rc_context
lazy from matplotlib.figure import Figure

WIDE, NARROW = 8.5, 3.9  # inches, like every length here: for a page, and for a phone
INK, RULE, PRIOR, POSTERIOR, BASELINE = "#1c2530", "#c5ccd3", "#d9822b", "#1f6fb2", "#7d8a96"
FONT_SIZE = 9
MOST_SHAPES = 300  # more points than this are saved as pixels
LONGEST_LABEL, LONGEST_TITLE = 36, 40
LEFT, ABOVE, LINE = 0.75, 0.3, 0.2  # the usual margins of a panel, and a line of the legend
LETTER = 0.068  # the mean width of one
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
# Text stays text in SVG, so that a browser shows every script. Journals ask for TrueType fonts in PDF.
SAVING: Any = {"svg.fonttype": "none", "svg.hashsalt": "fipsdask", "pdf.fonttype": 42}
UNDATED = {"svg": ("Creator", "Date", "Format", "Type"), "pdf": ("CreationDate",), "png": ()}

# For ticks a year, a month, a day, an hour, a minute and a second apart. Days name their months, since the note at
# the end of the axis is only of the last tick.
DATES: Any = {
    "formats": ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S"],
    "zero_formats": ["", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M"],
    "offset_formats": ["", "%Y", "%Y", "%d %b %Y", "%d %b %Y", "%d %b %Y"],
}

_saving = threading.Lock()  # Matplotlib's settings are global


@dataclass(eq=False)
class Sheet:
    """A figure's panels, under a legend. They stand in `columns`, or in one where they would be too narrow."""

    count: int
    columns: int
    height: float  # of a panel, or with `is_shaped` its ratio to the width
    left: float = LEFT
    below: float = 0.55
    right: float = 0.2
    narrowest: float = 3.2  # with its margins
    is_shaped: bool = False
    note: str = ""
    panels: list[Any] = field(init=False)

    def __post_init__(self) -> None:
        self._figure = Figure()
        self.panels = [_styled(self._figure.add_axes((0, 0, 1, 1))) for _ in range(self.count)]

    def at(self, width: float) -> Figure:
        """Return the figure, laid out for a width."""
        columns = min(self.columns, self.count)
        columns = columns if width / columns >= self.narrowest else 1
        across, height = width / columns - self.left - self.right, self.height
        if self.is_shaped:
            across = min(across / max(self.height / 1.2, 1), 4.5)
            height = across * self.height
        strip, step = self._legend(width), height + ABOVE + self.below
        total = strip + step * -(-self.count // columns)
        self._figure.set_size_inches(width, total)
        for k, axes in enumerate(self.panels):
            row, column = divmod(k, columns)
            left, bottom = column * width / columns + self.left, total - strip - step * (row + 1) + self.below
            axes.set_position((left / width, bottom / total, across / width, height / total))
            # A label without a place costs a measurement of every tick.
            axes.xaxis.set_label_coords(0.5, -0.27 / height)
            axes.yaxis.set_label_coords(-0.55 / across, 0.5)
            axes.title.set_x(min(LEFT - self.left, 0) / across)
        return self._figure

    def _legend(self, width: float) -> float:
        """Explain each labelled mark once, and return the height that this takes."""
        marks = (pair for axes in self.panels for pair in zip(*axes.get_legend_handles_labels(), strict=True))
        found = {name: mark for mark, name in marks}
        self._figure.legends.clear()
        if not found:
            return 0.0
        lengths = sorted((0.5 + LETTER * len(name) for name in found), reverse=True)
        columns = max(sum(length <= width for length in accumulate(lengths)), 1)
        self._figure.legend(
            list(found.values()),
            list(found),
            loc="upper right",
            ncols=columns,
            title=self.note or None,
            alignment="right",
            frameon=False,
            fontsize=FONT_SIZE,
            title_fontsize=FONT_SIZE,
            borderaxespad=0,
            columnspacing=1.2,
            handlelength=1.5,
        )
        return 0.05 + LINE * (-(-len(found) // columns) + bool(self.note))


def _styled(axes: Any) -> Any:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(RULE)
    axes.tick_params(labelsize=FONT_SIZE - 1, color=RULE, labelcolor=INK, length=3)
    axes.locator_params(nbins=4)
    axes.ticklabel_format(useOffset=False, scilimits=(-3, 5))
    axes.xaxis.get_offset_text().set_size(FONT_SIZE - 1)
    axes.yaxis.get_offset_text().set(size=FONT_SIZE - 1, ha="right", x=-0.01)  # over the ticks, where no title is
    return axes


def label(value: Any, longest: int = LONGEST_LABEL) -> str:
    """Return a user's label as a short line that Matplotlib does not take for mathematics."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value))
    return (text if len(text) <= longest else text[: longest - 1] + "…").replace("$", r"\$")


def typeset(units: str) -> str:
    """Return units with their powers raised: m⁻² for m-2."""
    return re.sub(r"(?<![A-Za-z])(k?m|s|yr|mol)\^?(-?\d)\b", lambda m: m[1] + m[2].translate(SUPERSCRIPTS), units)


def describe(axes: Any, title: str = "", x: str = "", y: str = "") -> None:
    """Name a panel and its axes."""
    style = {"fontsize": FONT_SIZE + 0.5, "fontweight": "bold", "color": INK}
    axes.set_title(label(title, LONGEST_TITLE), ha="left", y=1.0, **style)
    axes.set_xlabel(label(x, LONGEST_TITLE), fontsize=FONT_SIZE, color=INK)
    axes.set_ylabel(label(y), fontsize=FONT_SIZE, color=INK)


def margin_for(labels: list[str]) -> float:
    """Return the room that some tick labels need."""
    return max(LEFT, 0.2 + LETTER * max(map(len, labels), default=0))


def date_axis(axes: Any) -> None:
    locator = dates.AutoDateLocator(minticks=3, maxticks=6)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, **DATES))


def saved(draw: Callable[[], Figure], form: str, dpi: int) -> bytes:
    """Draw a figure, and return it as an SVG, PDF or PNG file."""
    file = io.BytesIO()
    with _saving, rc_context(SAVING), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|AutoDateLocator")
        draw().savefig(file, format=form, dpi=dpi, metadata=dict.fromkeys(UNDATED[form]))
    return file.getvalue()


def svg(draw: Callable[[], Figure]) -> bytes:
    return saved(draw, "svg", 170)
