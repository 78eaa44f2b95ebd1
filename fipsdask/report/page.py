"""One self-contained HTML page, from text, tables and figures that are yet to be drawn."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

lazy from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from fipsdask.linalg.arrays import fetch
from fipsdask.report import canvas
from fipsdask.report.verdict import Verdict
from fipsdask.runtime.scratch import Scratch

# The letters in a row of a table that fit across a sheet of paper, a tablet and a phone, and those between two cells.
PAPER, TABLET, PHONE, GUTTER = 104, 76, 46, 2
LONG_TEXT, LONG_WORD = 22, 14  # a longer label, or word of a heading, may break anywhere


@dataclass(frozen=True)
class PageTable:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # how many of the first columns hold text
    note: str = ""

    @property
    def widths(self) -> list[int]:
        """The letters that each column needs. Numbers never break."""
        longest = [max(map(len, cells)) for cells in zip(*self.rows, strict=True)]
        heads = [min(max(map(len, name.split(" "))), LONG_WORD) for name in self.headings] or [0] * len(longest)
        cells = [min(own, LONG_TEXT) if k < self.labels else own for k, own in enumerate(longest)]
        return [GUTTER + max(pair) for pair in zip(cells, heads, strict=False)]

    @property
    def size(self) -> str:
        """The style that says on which screens each row becomes a card."""
        width = sum(self.widths) if self.headings else 0
        return "small" if width <= PHONE else "medium" if width <= TABLET else "large"

    def parts(self) -> Iterator[PageTable]:
        """Yield tables that each fit on paper, with the labels and some of the other columns."""
        widths, runs = self.widths, [list(range(self.labels))]
        for column in range(self.labels, len(widths)):
            if len(runs[-1]) > self.labels and sum(widths[k] for k in [*runs[-1], column]) > PAPER:
                runs.append(list(range(self.labels)))
            runs[-1].append(column)
        for run in runs:
            headings = [self.headings[k] for k in run if k < len(self.headings)]
            yield PageTable(headings, [[row[k] for k in run] for row in self.rows], self.labels)


@dataclass(frozen=True, eq=False)
class Exhibit:
    """Shown in this order, without what is empty."""

    title: str = ""
    text: str = ""
    draw: Callable[[], canvas.Sheet] | None = None
    table: PageTable | None = None
    items: Sequence[str] = ()
    code: str = ""
    is_folded: bool = False
    name: str = ""  # of the figure, where it is saved as a file


@dataclass(frozen=True)
class Headline:
    name: str
    value: str
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    verdict: Verdict
    totals: Sequence[Headline] = ()
    facts: Sequence[Headline] = ()
    sections: Mapping[str, Sequence[Exhibit]] = field(default_factory=dict)


@dataclass(frozen=True)
class Printing:
    """How figures are saved as files of their own."""

    formats: Sequence[str] = ()
    width: float = canvas.WIDE
    dpi: int = 300


@dataclass(frozen=True)
class Drawn:
    wide: str  # data URLs
    narrow: str
    files: Mapping[str, bytes]  # by their formats


def drawn(parts: Sequence[Exhibit], printing: Printing, scratch: Scratch) -> dict[Exhibit, Drawn]:
    """Draw the parts' figures, each as a task."""
    parts = [part for part in parts if part.draw is not None]
    found = scratch.map("figures", _drawn, [scratch.share(part.draw) for part in parts], printing)
    return dict(zip(parts, found, strict=True))


def _drawn(draw: Any, printing: Printing) -> Drawn:
    sheet = cache(lambda: fetch(draw)())  # which is made once, and only laid out again

    def url(width: float) -> str:
        return "data:image/svg+xml;base64," + b64encode(canvas.svg(lambda: sheet().at(width))).decode()

    files = {form: canvas.saved(lambda: sheet().at(printing.width), form, printing.dpi) for form in printing.formats}
    return Drawn(url(canvas.WIDE), url(canvas.NARROW), files)


def html(page: Page, images: Mapping[Exhibit, Drawn]) -> str:
    return _template().render(page=page, images=images)


@cache
def _template() -> Template:
    options: dict[str, Any] = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    return Environment(loader=PackageLoader(__package__, "."), autoescape=True, **options).get_template("page.html")
