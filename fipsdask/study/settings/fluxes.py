"""The sections on fluxes: the state's period, its sectors, and tables of totals."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from fipsdask import limits
from fipsdask.readers.paths import NETCDF
from fipsdask.study.settings.describing import OneOrList
from fipsdask.study.settings.unknowns import Spread, UnknownScale
from fipsdask.study.settings.values import (
    Amount,
    Bound,
    Box,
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


def _or_auto(value: Any, as_file: Callable[[Any], Any]) -> Any:
    return AUTO if isinstance(value, str) and value.strip().lower() == AUTO else as_file(value)


def _amounts(value: Any) -> Any:
    return (AMOUNTS if isinstance(value, dict) else AMOUNT).validate_python(value)


def _std(value: Any, info: ValidationInfo) -> Any:
    """Files or an object alone are short for a table with the key `files`."""
    is_file = isinstance(value, str) and value.lower().endswith(NETCDF)
    if isinstance(value, str | int | float) and not is_file:
        return AMOUNT.validate_python(value)
    return Std.model_validate(value if isinstance(value, dict) else {"files": value}, context=info.context)


class State(Section):
    """The period, the steps and the area that are solved for.

    Examples
    --------
    >>> state = fd.study.State(start="2024-01-01", end="2025-01-01", step="1 month")
    """

    start: Time | None = None
    """The start of the period, in UTC. By default it is that of the footprints."""
    end: Time | None = None
    """The end of the period, in UTC, which is not part of it. By default it is that of the footprints."""
    window: Step | None = None
    """In place of `start`, how far the period reaches back from its end. It begins at the start of a step, and months
    follow the calendar."""
    extent: Box | None = None
    """`[south, north, west, east]` of a wider grid than that of the first footprints, in degrees, or in metres on a
    projected grid."""
    crop: Box | None = None
    """`[south, north, west, east]` of the cells that are solved for, in degrees, or in metres on a projected grid. The
    cells outside keep the fluxes of their inventories."""
    step: Step | None = None
    """The time for which each element holds, such as `"1 month"`. Months follow the calendar. Other steps count from
    `start`, or else from a Monday midnight. By default there is one step."""

    @model_validator(mode="after")
    def _is_a_period(self) -> Self:
        if self.start is not None and self.window is not None:
            raise ValueError("has both a 'start' and a 'window', which sets the start. Remove one")
        if self.start is not None and self.end is not None and self.end <= self.start:
            raise ValueError("must have its 'end' after its 'start'")
        return self


class InventoryFiles(Section):
    files: Patterns
    """The inventory, by moles or by mass, on any grid. It is regridded so that totals are kept."""
    variable: str | None = None
    """The variable to read. By default it is `flux`, or else the only one on a grid."""
    units: str | None = None
    """The inventory's units, where its files lack them or have them wrong."""
    stamp: Stamp | None = None
    """Where in its step each time lies, if the files give no bounds. By default that is as the files state, or else the
    start. The key is required if the times look like middles, or like the last days of months."""
    positive: Word[Literal["up", "down"]] | None = None
    """`"up"` if positive numbers are emission, or `"down"` if they are uptake. By default this is as the files
    state."""
    hold: bool = False
    """Whether times that the files lack take the nearest earlier step, or else the first. Without `hold` or `repeat`,
    such times are an error."""
    repeat: bool = False
    """Whether times before and after the files' span take the same time of their nearest year, as for a climatology."""
    partial: bool = False
    """Whether the flux is zero where the inventory's grid ends. Otherwise a grid that is too small is an error."""


class Std(Section):
    """A sector's prior std as a map, as the std of some totals, or as a map that is scaled to give those.

    Examples
    --------
    >>> std = fd.study.Std(total="30%", of="countries", region="FRANCE")
    >>> farms = fd.study.Sector(files="farms.nc", length="100km", std=std)
    """

    files: Patterns | None = None
    """A map of stds, in the units of a flux, or in `%` or `1` for shares of the inventory. With a `total`, its pattern
    is scaled. Without a map, the pattern is one share of the prior everywhere."""
    variable: str | None = None
    """The variable of the map to read."""
    units: str | None = None
    """The map's units, where its files lack them or have them wrong."""
    stamp: Stamp | None = None
    """Where in its step each time of the map lies, if the files give no bounds."""
    total: Annotated[
        float | str | dict[str | int, float | str] | None, PlainValidator(_amounts, Amount | dict[str, Amount])
    ] = None
    """The std that the sector's total is to have: a share of that total such as `"30%"`, an amount per time such as
    `"0.5 Tg/yr"`, or a table with one of these for each region."""
    of: str | None = None
    """The table under `totals` that gives the mask and the periods. If it has a `frequency`, every period gets the std,
    and must hold whole steps of the state. By default the total is that of the whole domain and period."""
    region: Some[str | int] | None = None
    """The regions that each get the std. By default all of the table's do."""
    elsewhere: Amount | None = None
    """The std of the elements outside those regions, such as `"50%"`. By default they are scaled by the geometric mean
    of the regions' factors."""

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
    """An inventory, and the elements of the state that adjust it.

    Each sector is a block of the state, labelled by `time` and by `lat` and `lon` or `region`.

    Examples
    --------
    >>> farms = fd.study.Sector(files="farms.nc", coarsen=4, std="50%", length="100km", timescale="30D")
    >>> ocean = fd.study.Sector(files="ocean.nc", state="fixed")
    """

    state: Word[Literal["scale", "flux", "fixed"]] = "scale"
    """What is solved for. `"scale"` gives factors on the inventory, `"flux"` gives mean fluxes in µmol m⁻² s⁻¹, and
    `"fixed"` keeps the inventory as it is."""
    coarsen: Annotated[list[Side], Field(min_length=2, max_length=2), BeforeValidator(_twice), OneOrList] | None = None
    """How many cells lie along each side of an element, or `[north, east]` for the two sides. They are counted from the
    south-west corner. By default each cell is an element."""
    basis: Annotated[OneFile, WrapValidator(_or_auto)] | None = None
    """A map of regions that are the elements, or `"auto"` to choose them from the footprints. A map is numbered from 1,
    but in InTEM's outer region definitions 0 is a region too. A cell goes to the region that holds most of it. A cell
    of no region keeps the inventory's flux, and the run counts these."""
    basis_variable: str | None = None
    """The variable of the `basis` file to read."""
    regions: Annotated[Count, at_most(limits.REGIONS)] | None = None
    """How many regions `basis = "auto"` chooses."""
    crop: Box | None = None
    """`[south, north, west, east]` of this sector's cells that are solved for. By default it is the `crop` under
    `state`."""
    std: Annotated[float | str | Std | None, PlainValidator(_std, Amount | Patterns | Std)] = None  # type: ignore[assignment]
    """The prior std of each element, which every sector needs unless it is fixed. It is a share of the prior such as
    `"50%"`, or with `state = "flux"` also a flux. It may also be a NetCDF file with a map of stds, or a table that sets
    the std of a total."""
    length: str | None = None
    """The distance over which the prior's errors are correlated, such as `"100km"`. Basis regions lie at their
    centroids, which join their labels. By default there is no correlation in space."""
    unknown_length: UnknownScale | None = None
    """A factor on `length`, which is inferred from the data. The results give the length itself, named after the
    sector, as in `farms_length_km`, or `farms_length_m` on a projected grid."""
    lognormal: bool = False
    """Whether the scale factors have a lognormal prior, so that the fluxes keep their sign. Its mean is 1 and its std
    is `std`. `length`, `timescale` and `unknown` then apply to the logs."""
    lower: Bound | None = None
    """The least value of an element, at which its Gaussian prior is cut off. With 0, no flux changes its sign, or with
    `state = "flux"`, no element's mean flux is negative. Any other bound is a factor such as `"20%"` for scale factors,
    and a flux such as `"-1 umol m-2 s-1"` for fluxes."""
    upper: Bound | None = None
    """The greatest value of an element, which is written as `lower` is."""
    correlation: Word[Literal["exponential", "gaussian", "matern"]] = "exponential"
    """How the correlation falls with distance."""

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
        elif self.unknown and (self.length or self.timescale) and (self.lower, self.upper) != (None, None):
            raise ValueError(
                "has bounds and correlations, so its std cannot be unknown: the share of such a prior that lies within "
                "the bounds has no closed form. Remove 'unknown', or set lognormal = true in place of the bounds"
            )
        elif (self.unknown_length or self.unknown_timescale) and (self.lower, self.upper) != (None, None):
            raise ValueError(
                "has bounds, so its length and timescale cannot be unknown. Remove 'unknown_length' and "
                "'unknown_timescale', or set lognormal = true in place of the bounds"
            )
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
    """A table of mean emission rates by region and period, which a run writes to `NAME.csv`.

    Examples
    --------
    >>> benelux = {"BENELUX": ["BEL", "NLD", "LUX"]}
    >>> countries = fd.study.Totals(mask="countries.nc", regions=["FRA", "DEU"], groups=benelux, frequency="1 year")
    """

    mask: OneFile | None = None
    """A map of regions, on any grid. Its numbers count from 0 into a variable `name`, or follow that variable's
    coordinate or CF's `flag_values`. Without names they count from 1, or from 0 in InTEM's outer region definitions. By
    default the whole domain is one region."""
    variable: str | None = None
    """The variable of the mask to read."""
    regions: Some[str | int] | None = None
    """The names or numbers of the regions to report, by default all that reach into the domain. A country may also be
    given by its short name, or by its ISO code of two or three letters. Only the part of a region on the footprints'
    grid counts, and the run says how much that is."""
    groups: dict[str, Some[str | int]] = {}
    """Further rows, each the sum of some regions, such as `{ BENELUX = ["BEL", "NLD", "LUX"] }`. The members need not
    be among `regions`."""
    sectors: Some[str] | None = None
    """The sectors to count, by default all."""
    by_sector: bool = False
    """Whether each sector gets rows of its own."""
    frequency: Step | None = None
    """The length of the periods. A row is labelled by the start of its period, and the run says if it covers only part
    of one. By default there is one mean over the whole period."""
    units: str = "Tg/yr"
    """The units of the table: any mass or amount per time."""

    @model_validator(mode="after")
    def _has_a_mask(self) -> Self:
        if self.mask is None and (idle := sorted({"regions", "variable", "groups"} & self.model_fields_set)):
            raise ValueError(f'has the key {idle[0]!r}, so it needs mask = "FILE.nc"')
        return self
