"""How results are shown: the units of a problem that states none, and the figures."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator
lazy from matplotlib import colormaps

from fipsdask import units
from fipsdask.model.names import suggestion
from fipsdask.study.settings.values import Section, Some, Word

NARROWEST, WIDEST = 75, 500  # mm


class Units(Section):
    """The units of a problem's numbers, as ``[units]`` states them. They label results, and convert nothing."""

    state: str | dict[str, str] | None = Field(None, description="Those of the state, or of each of its blocks.")
    observations: str | dict[str, str] | None = Field(None, description="Those of the observations, or of each block.")


def _width(text: str) -> str:
    if not NARROWEST <= (units.amount(text, "mm") or 0) <= WIDEST:
        raise ValueError(f'must be a length from {NARROWEST} to {WIDEST} mm, like "180 mm", not {text!r}')
    return text


def _colormap(name: str) -> str:
    if name not in colormaps:
        raise ValueError(f"must name one of Matplotlib's colormaps, not {name!r}. {suggestion(name, list(colormaps))}")
    return name


class Figures(Section):
    """The report's figures as files of their own, as ``[figures]`` describes them.

    Parameters
    ----------
    format
        "pdf", "svg" or "png", or a list of these.
    width, dpi
        The width on paper, such as "83 mm", and the dots per inch of whatever is saved as pixels.
    extent
        South, north, west and east of the maps, in the report too.
    units
        The units of the maps of fluxes, such as "kg/km2/yr".
    colors, limits, log
        The colour scale of the prior and the posterior: a colormap, its two ends, and whether it is logarithmic.
    """

    format: Some[Word[Literal["pdf", "svg", "png"]]] = ["pdf"]
    width: Annotated[str, AfterValidator(_width)] = "180 mm"
    dpi: Annotated[int, Field(ge=50, le=1200)] = 300
    extent: Annotated[list[float], Field(min_length=4, max_length=4)] | None = None
    units: str | None = None
    colors: Annotated[str, AfterValidator(_colormap)] | None = None
    limits: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    log: bool = False

    @model_validator(mode="after")
    def _ascends(self) -> Self:
        if self.extent and (self.extent[0] >= self.extent[1] or self.extent[2] >= self.extent[3]):
            raise ValueError(f"has the 'extent' {self.extent}. Give [south, north, west, east], with 190 for 170°W")
        if self.limits and (self.limits[0] >= self.limits[1] or (self.log and self.limits[0] <= 0)):
            raise ValueError(f"has the 'limits' {self.limits}. Give the lower first, and with 'log' both above 0")
        return self

    @property
    def inches(self) -> float:
        return units.required(self.width, "inch", "width")
