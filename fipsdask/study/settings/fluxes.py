"""The sections on fluxes: the state's period, its sectors, and tables of totals."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from fipsdask import limits
from fipsdask.study.settings.unknowns import Spread
from fipsdask.study.settings.values import (
    Amount,
    Count,
    OneFile,
    Patterns,
    Section,
    Some,
    Stamp,
    Step,
    Time,
    Word,
    at_most,
)

AUTO = "auto"  # the basis that is chosen from the footprints
AMOUNT = TypeAdapter[float | str](Amount)
AMOUNTS = TypeAdapter(Annotated[dict[str | int, Amount], Field(min_length=1)])

Side = Annotated[Count, at_most(limits.CELLS)]  # of an element, in cells


def _twice(value: Any) -> Any:
    return value if isinstance(value, list) else [value, value]


def _is_a_box(sides: list[float]) -> list[float]:
    if len(sides) != 4 or sides[0] >= sides[1] or sides[2] >= sides[3]:
        raise ValueError("must be [south, north, west, east]; past the date line, write 190 for -170")
    return sides


def _or_auto(value: Any, as_file: Callable[[Any], Any]) -> Any:
    return AUTO if isinstance(value, str) and value.strip().lower() == AUTO else as_file(value)


def _amounts(value: Any) -> Any:
    return (AMOUNTS if isinstance(value, dict) else AMOUNT).validate_python(value)


def _std(value: Any, info: ValidationInfo) -> Any:
    """Files or an object alone are short for a table with the key `files`."""
    is_file = isinstance(value, str) and value.lower().endswith((".nc", ".nc4"))
    if isinstance(value, str | int | float) and not is_file:
        return AMOUNT.validate_python(value)
    return Std.model_validate(value if isinstance(value, dict) else {"files": value}, context=info.context)


Crop = Annotated[list[float], AfterValidator(_is_a_box)]


class State(Section):
    """The period and the steps that are solved for, as ``[state]`` describes them.

    Parameters
    ----------
    start, end
        Times in UTC. By default the period is the span of the footprints.
    window
        In place of `start`, how far the period reaches back from its end.
    extent
        South, north, west and east, to widen the footprints' grid.
    crop
        South, north, west and east of the cells that are solved for. The others keep their inventories' fluxes.
    step
        A length of time such as "1 month". By default there is one step.
    """

    start: Time | None = None
    end: Time | None = None
    window: Step | None = None
    extent: Annotated[list[float], Field(min_length=4, max_length=4)] | None = None
    crop: Crop | None = None
    step: Step | None = None

    @model_validator(mode="after")
    def _is_a_period(self) -> Self:
        if self.start is not None and self.window is not None:
            raise ValueError("has both a 'start' and a 'window', which sets the start. Remove one")
        if self.start is not None and self.end is not None and self.end <= self.start:
            raise ValueError("must have its 'end' after its 'start'")
        if self.extent and (self.extent[0] >= self.extent[1] or self.extent[2] >= self.extent[3]):
            raise ValueError("must have its 'extent' as [south, north, west, east]; past the date line, 190 for -170")
        return self


class InventoryFiles(Section):
    files: Patterns
    variable: str | None = None
    units: str | None = None
    stamp: Stamp | None = None
    positive: Word[Literal["up", "down"]] | None = None
    hold: bool = False
    repeat: bool = False
    partial: bool = False


class Std(Section):
    """A sector's `std` as a map, as the std of some totals, or as a map that is scaled to give those.

    Parameters
    ----------
    files
        Files or xarray objects of stds, in units of a flux, or in "%" or "1" for shares of the inventory.
    variable, units, stamp
        Which variable to read, and what the files lack or have wrong.
    total
        The std of the sector's total: a share such as "30%", an amount such as "0.5 Tg/yr", or one for each region.
    of, region
        The table of totals whose rows get that std, and its regions that do. By default it is the whole domain's.
    elsewhere
        The std of the elements outside those regions, such as "50%". By default they are scaled as the regions are.
    """

    files: Patterns | None = None
    variable: str | None = None
    units: str | None = None
    stamp: Stamp | None = None
    total: Annotated[float | str | dict[str | int, float | str] | None, PlainValidator(_amounts)] = None
    of: str | None = None
    region: Some[str | int] | None = None
    elsewhere: Amount | None = None

    @model_validator(mode="after")
    def _gives_a_std(self) -> Self:
        if self.files is None and self.total is None:
            raise ValueError('needs a map, as files = "FILE.nc", or the std of a total, such as total = "30%"')
        needs = dict.fromkeys(["variable", "units", "stamp"], "files") | {"of": "total"}
        for key, needed in (needs | {"region": "of", "elsewhere": "of"}).items():
            if key in self.model_fields_set and getattr(self, needed) is None:
                raise ValueError(f"has the key {key!r}, so it needs {needed!r} too")
        if isinstance(self.total, dict) and (self.of is None or self.region is not None):
            raise ValueError("has a total for each region, so it needs their table as 'of', and no 'region'")
        return self


class Sector(InventoryFiles, Spread):
    """An inventory and the elements that adjust it, as ``[sectors.NAME]`` describes them.

    Parameters
    ----------
    files
        Files, folders, patterns or xarray objects of fluxes.
    variable, units, stamp, positive
        Which variable to read, and what the files lack or have wrong.
    hold, repeat, partial
        Whether to fill missing times from the step before or from the nearest year, and missing cells with zero.
    state
        Whether the elements are "scale" factors or a "flux", or the sector is "fixed".
    coarsen, basis, basis_variable
        The elements: blocks of cells, or the regions of a map. By default each cell is one.
    regions
        With basis="auto", how many regions to choose from footprints times flux.
    crop
        South, north, west and east of the cells that are solved for, in place of the state's.
    std, length, correlation, timescale, lognormal, unknown
        Their prior, such as std="50%", length="100km" and timescale="7D". The std may also be a map, or a `Std`.
    """

    state: Word[Literal["scale", "flux", "fixed"]] = "scale"
    coarsen: Annotated[list[Side], Field(min_length=2, max_length=2), BeforeValidator(_twice)] | None = None
    basis: Annotated[OneFile, WrapValidator(_or_auto)] | None = None
    basis_variable: str | None = None
    regions: Annotated[Count, at_most(limits.REGIONS)] | None = None
    crop: Crop | None = None
    std: Annotated[float | str | Std | None, PlainValidator(_std)] = None  # type: ignore[assignment]
    length: str | None = None
    lognormal: bool = False
    correlation: Word[Literal["exponential", "gaussian", "matern"]] = "exponential"

    @model_validator(mode="after")
    def _fits_its_state(self) -> Self:
        if self.hold and self.repeat:
            raise ValueError("has both 'hold' and 'repeat', for the times that its files lack. Keep one")
        if self.state == "fixed":
            if idle := sorted(self.model_fields_set - {*InventoryFiles.model_fields, "state"}):
                raise ValueError(f"is fixed, so remove its key {idle[0]!r}")
        elif self.lognormal and self.state == "flux":
            raise ValueError('is lognormal, so that its fluxes keep their sign, which takes state = "scale"')
        elif self.lognormal and self.unknown and self.unknown.prior == "flat":
            raise ValueError('is lognormal, so its unknown needs a proper prior, such as "halfnorm"')
        elif self.std is None:
            raise ValueError('needs the std of its prior, such as std = "50%"')
        if self.basis is not None and self.coarsen is not None:
            raise ValueError("has basis regions, which 'coarsen' does not apply to. Remove one of the two")
        if self.basis == AUTO and (self.regions is None or self.basis_variable is not None):
            raise ValueError(
                "has basis = \"auto\", which takes a count, such as regions = 200, and no 'basis_variable'"
            )
        if self.basis != AUTO and self.regions is not None:
            raise ValueError("has a count of 'regions', so it needs basis = \"auto\" too")
        for key, needed in (("correlation", "length"), ("basis_variable", "basis")):
            if key in self.model_fields_set and getattr(self, needed) is None:
                raise ValueError(f"has the key {key!r}, so it needs a {needed!r} too")
        return self


class Totals(Section):
    """A table of emissions by region and period, as ``[totals.NAME]`` describes it.

    Parameters
    ----------
    mask, variable, regions
        A map of regions, as a file or an object, and the regions to take. By default the whole grid is one.
        A country may also be given by its short name or its ISO code.
    groups
        Further rows, each the sum of some regions, such as ``{"BENELUX": ["BEL", "NLD", "LUX"]}``.
    sectors, by_sector
        The sectors to count, and whether each gets its own rows.
    frequency
        The length of the periods. By default there is one.
    units
        A mass or an amount per time.
    """

    mask: OneFile | None = None
    variable: str | None = None
    regions: Some[str | int] | None = None
    groups: dict[str, Some[str | int]] = {}
    sectors: Some[str] | None = None
    by_sector: bool = False
    frequency: Step | None = None
    units: str = "Tg/yr"

    @model_validator(mode="after")
    def _has_a_mask(self) -> Self:
        if self.mask is None and (idle := sorted({"regions", "variable", "groups"} & self.model_fields_set)):
            raise ValueError(f'has the key {idle[0]!r}, so it needs mask = "FILE.nc"')
        return self
