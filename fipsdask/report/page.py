"""One self-contained HTML page, from text, tables and figures that are yet to be drawn."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

lazy from jinja2 import Environment, PackageLoader, StrictUndefined, Template
lazy from matplotlib.figure import Figure

from fipsdask.linalg.arrays import fetch
from fipsdask.report import canvas
from fipsdask.runtime.scratch import Scratch

type Drawing = Callable[[], Figure]  # as a dataclass's own annotation, this would load Matplotlib


@dataclass(frozen=True)
class PageTable:
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # how many of the first columns hold text
    note: str = ""


@dataclass(frozen=True, eq=False)
class Exhibit:
    """Shown in this order, without what is empty."""

    title: str = ""
    text: str = ""
    draw: Drawing | None = None
    table: PageTable | None = None
    items: Sequence[str] = ()
    code: str = ""
    is_folded: bool = False


@dataclass(frozen=True)
class Headline:
    name: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    headlines: Sequence[Headline] = ()
    sections: Mapping[str, Sequence[Exhibit]] = field(default_factory=dict)


def images(parts: Sequence[Exhibit], scratch: Scratch) -> dict[Exhibit, str]:
    """Draw the parts' figures, each as a task, and return them as data URLs."""
    drawn = [part for part in parts if part.draw is not None]
    return dict(zip(drawn, scratch.map("figures", _image, [scratch.share(part.draw) for part in drawn]), strict=True))


def _image(draw: Any) -> str:
    return "data:image/svg+xml;base64," + b64encode(canvas.svg(fetch(draw))).decode()


def html(page: Page, images: Mapping[Exhibit, str]) -> str:
    return _template().render(page=page, images=images)


@cache
def _template() -> Template:
    options: dict[str, Any] = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    return Environment(loader=PackageLoader(__package__, "."), autoescape=True, **options).get_template("page.html")
