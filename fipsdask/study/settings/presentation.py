"""How results are shown: the units of a problem that states none, and the figures."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator
lazy from matplotlib import colormaps

from fipsdask import units
from fipsdask.model.names import suggestion
from fipsdask.study.settings.values import Box, Section, Some, Word

NARROWEST, WIDEST = 75, 500  # mm


class Units(Section):
    """The units of a problem that states none. They label the results, and convert nothing."""

    state: str | dict[str, str] | None = None
    """The units of the state, or a table with those of each of its blocks."""
    observations: str | dict[str, str] | None = None
    """The units of the observations, or a table with those of each of their blocks."""


def _width(text: str) -> str:
    if not NARROWEST <= (units.amount(text, "mm") or 0) <= WIDEST:
        raise ValueError(f'must be a length from {NARROWEST} to {WIDEST} mm, like "180 mm", not {text!r}')
    return text


def _colormap(name: str) -> str:
    if name not in colormaps:
        raise ValueError(f"must name one of Matplotlib's colormaps, not {name!r}. {suggestion(name, list(colormaps))}")
    return name


class Figures(Section):
    """Saves the report's figures as files for a journal, and styles its maps."""

    format: Some[Word[Literal["pdf", "svg", "png"]]] = ["pdf"]
    """The kinds of file to save."""
    width: Annotated[str, AfterValidator(_width)] = "180 mm"
    """The width on paper, from 75 to 500 mm."""
    dpi: Annotated[int, Field(ge=50, le=1200)] = 300
    """The dots per inch of a PNG file, and of whatever the other formats hold as pixels."""
    extent: Box | None = None
    """`[south, north, west, east]` of the maps, in degrees. Past the date line, write 190 for 170°W. By default the
    maps show the regions of the totals."""
    units: str | None = None
    """The units of the maps of emissions, as an amount or a mass such as `"kg/km2/yr"`. By default they are mol m⁻²
    s⁻¹, with a prefix."""
    colors: Annotated[str, AfterValidator(_colormap)] | None = None
    """The name of a Matplotlib colormap for the prior and the posterior. By default it runs from yellow to brown, or
    from blue to red if there are sinks."""
    limits: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """The two ends of that colour scale. By default they follow the values."""
    log: bool = False
    """Whether that colour scale is logarithmic."""

    @model_validator(mode="after")
    def _ascends(self) -> Self:
        if self.limits and (self.limits[0] >= self.limits[1] or (self.log and self.limits[0] <= 0)):
            raise ValueError(f"has the 'limits' {self.limits}. Give the lower first, and with 'log' both above 0")
        return self

    @property
    def inches(self) -> float:
        return units.required(self.width, "inch", "width")
