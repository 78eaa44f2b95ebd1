"""The sections that build a problem from footprints, observations and inventories."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fipsdask import limits
from fipsdask.study.settings.unknowns import UnknownFactor
from fipsdask.study.settings.values import (
    Amount,
    Count,
    Duration,
    Patterns,
    Place,
    Section,
    Some,
    Step,
    Time,
    Word,
    at_most,
)

Stamp = Word[Literal["start", "middle", "end"]]  # where in its interval a time lies
Side = Annotated[Count, at_most(limits.CELLS)]  # of an element, in cells


def _twice(value: Any) -> Any:
    return value if isinstance(value, list) else [value, value]


def _averaged(length: timedelta) -> timedelta:
    if length.days > 366 * limits.AVERAGED_YEARS:
        raise ValueError(f"must be at most {limits.AVERAGED_YEARS} years")
    return length


Averaged = Annotated[Duration, AfterValidator(_averaged)]  # the time that one value stands for


class Footprints(Section):
    files: Patterns
    site: str | None = None
    height: float | None = None
    period: Averaged | None = None
    stamp: Stamp | None = None
    time_resolved: bool | None = None
    units: str | None = None
    max_level: Count | None = None  # these three are for columns
    top: str | None = None
    radius: str | None = None

    @model_validator(mode="after")
    def _has_one_top(self) -> Self:
        if self.max_level is not None and self.top is not None:
            raise ValueError("has both 'max_level' and 'top', which each say how far up a column reaches. Keep one")
        return self


class Series(Section):
    """Files of mole fractions. The keys from `columns` to `format` are those of the readers' Layout."""

    files: Patterns
    units: str | None = None
    columns: dict[Word[str], str | list[str]] = {}
    time_format: str | None = None
    timezone: str | None = None
    stamp: Stamp = "start"
    duration: Averaged | None = None
    good_flags: Some[str | int] | None = None
    keep: dict[str, Some[str | int | float]] = {}
    missing: Some[float | str] = []
    site: str | None = None
    format: Word[str] | None = None


class BackgroundSeries(Series):
    longest_gap: Duration | None = None


class Observations(Series):
    scale: str | None = None
    height: float | None = None
    lat: Annotated[float, Field(ge=-90, le=90)] | None = None
    lon: float | None = None
    hours: Annotated[list[Annotated[float, Field(ge=0, le=24)]], Field(min_length=2, max_length=2)] | None = None
    hours_timezone: str = "UTC"
    error_correlation: Annotated[float, Field(ge=0, le=1)] = 0.55  # of soundings: IMI's value, found for TROPOMI
    prior_terms_removed: bool = False
    kernel_sum: Annotated[float, Field(gt=0, le=2)] | None = None

    @model_validator(mode="after")
    def _has_hours(self) -> Self:
        if self.hours and self.hours[0] == self.hours[1]:
            raise ValueError("keeps no hour, since 'hours' ends where it starts. [12, 16] keeps 12:00 to 15:59")
        return self

    @model_validator(mode="after")
    def _is_reduced(self) -> Self:
        if self.kernel_sum is not None and not self.prior_terms_removed:
            raise ValueError("has the key 'kernel_sum', which is for values with prior_terms_removed = true")
        return self


class State(Section):
    start: Time | None = None
    end: Time | None = None
    window: Step | None = None
    extent: Annotated[list[float], Field(min_length=4, max_length=4)] | None = None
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


class Spread(Section):
    """The prior covariance of a block."""

    std: Amount | None = None
    timescale: Duration | None = None
    unknown: UnknownFactor | None = None

    @model_validator(mode="after")
    def _has_a_std(self) -> Self:
        if self.std is None and (idle := sorted({"timescale", "unknown"} & self.model_fields_set)):
            raise ValueError(f"has the key {idle[0]!r}, so it needs a 'std' too")
        return self


class Inventory(Section):
    files: Patterns
    variable: str | None = None
    units: str | None = None
    stamp: Stamp | None = None
    positive: Word[Literal["up", "down"]] | None = None
    hold: bool = False
    repeat: bool = False
    partial: bool = False


class Sector(Inventory, Spread):
    state: Word[Literal["scale", "flux", "fixed"]] = "scale"
    coarsen: Annotated[list[Side], Field(min_length=2, max_length=2), BeforeValidator(_twice)] | None = None
    basis: Place | None = None
    basis_variable: str | None = None
    length: str | None = None
    lognormal: bool = False
    correlation: Word[Literal["exponential", "gaussian", "matern"]] = "exponential"

    @model_validator(mode="after")
    def _fits_its_state(self) -> Self:
        if self.hold and self.repeat:
            raise ValueError("has both 'hold' and 'repeat', for the times that its files lack. Keep one")
        if self.state == "fixed":
            if idle := sorted(self.model_fields_set - {*Inventory.model_fields, "state"}):
                raise ValueError(f"is fixed, so remove its key {idle[0]!r}")
        elif self.lognormal and self.state == "flux":
            raise ValueError('is lognormal, so that its fluxes keep their sign, which takes state = "scale"')
        elif self.std is None:
            raise ValueError('needs the std of its prior, such as std = "50%"')
        if self.basis is not None and self.coarsen is not None:
            raise ValueError("has basis regions, which 'coarsen' does not apply to. Remove one of the two")
        for key, needed in (("correlation", "length"), ("basis_variable", "basis")):
            if key in self.model_fields_set and getattr(self, needed) is None:
                raise ValueError(f"has the key {key!r}, so it needs a {needed!r} too")
        return self


class Boundary(Spread):
    """Mole fractions at the domain's edges. With a `std`, each edge's factor is solved for."""

    files: Patterns
    units: str | None = None
    stamp: Stamp | None = None
    step: Step | None = None


class Offsets(Spread):
    step: Step | None = None
    by_site: bool = True


class Background(Section):
    value: str | dict[str, str] | None = None
    series: BackgroundSeries | None = None
    boundary: Boundary | None = None
    offsets: Offsets | None = None

    @model_validator(mode="after")
    def _is_one_source(self) -> Self:
        given = [name for name in ("value", "series", "boundary") if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"would count the background twice, from {given[0]!r} and {given[1]!r}. Keep one")
        if not given and (self.offsets is None or self.offsets.std is not None):
            raise ValueError(
                'needs a value such as "1900 ppb" ("0 ppb" if the observations are enhancements), a '
                "[background.series], a [background.boundary], or [background.offsets] without a std"
            )
        return self


class Errors(Section):
    std: Amount | dict[str, Amount] | None = None
    relative: Amount | None = None
    timescale: Duration | None = None
    unknown: UnknownFactor | None = None


class Totals(Section):
    mask: Place | None = None
    variable: str | None = None
    regions: Some[str | int] | None = None
    sectors: Some[str] | None = None
    by_sector: bool = False
    frequency: Step | None = None
    units: str = "Tg/yr"

    @model_validator(mode="after")
    def _has_a_mask(self) -> Self:
        if self.mask is None and (idle := sorted({"regions", "variable"} & self.model_fields_set)):
            raise ValueError(f'has the key {idle[0]!r}, so it needs mask = "FILE.nc"')
        return self
