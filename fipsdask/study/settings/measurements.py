"""The sections on what was measured: footprints, observations and their errors."""

from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fipsdask import limits
from fipsdask.study.settings.unknowns import UnknownFactor
from fipsdask.study.settings.values import (
    Amount,
    Count,
    Duration,
    Patterns,
    Section,
    Some,
    Stamp,
    Step,
    Word,
)


def _averaged(length: timedelta) -> timedelta:
    if length.days > 366 * limits.AVERAGED_YEARS:
        raise ValueError(f"must be at most {limits.AVERAGED_YEARS} years")
    return length


Averaged = Annotated[Duration, AfterValidator(_averaged)]  # the time that one value stands for


class Footprints(Section):
    """Footprints from STILT, NAME or FLEXPART, as ``[[footprints]]`` describes them.

    Parameters
    ----------
    files
        Files, folders, patterns or xarray objects. Each key below replaces what they state or lack.
    site, height, period, stamp
        The receptors' site and inlet, the time that each stands for, and where in that time its stamp lies.
    time_resolved
        Whether to take time-resolved footprints. By default they are taken if a flux has a daily cycle.
    units
        Such as "ppm/(umol/m2/s)".
    max_level, top, radius
        For columns: how far up they reach, in a retrieval's levels or as a height, and how far around.
    """

    files: Patterns
    site: str | None = None
    height: float | None = None
    period: Averaged | None = None
    stamp: Stamp | None = None
    time_resolved: bool | None = None
    units: str | None = None
    max_level: Count | None = None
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
    stamp: Stamp | None = None
    duration: Averaged | None = None
    good_flags: Some[str | int] | None = None
    keep: dict[str, Some[str | int | float]] = {}
    missing: Some[float | str] = []
    site: str | None = None
    format: Word[str] | None = None
    scale: str | None = None


class Observations(Series):
    """Measured mole fractions, as ``[[observations]]`` describes them.

    Parameters
    ----------
    files
        Files, folders, patterns, DataFrames or xarray objects.
    units, scale, site, height, lat, lon
        What the files lack or have wrong. A `height` also picks one inlet among several.
    columns, time_format, timezone, stamp, duration, good_flags, keep, missing, format
        The layout of the files, as `readers.observations` takes it.
    hours, hours_timezone
        The hours of the day to keep, such as (12, 16), and their zone or "solar".
    average, least_footprints
        The windows, such as "4h", over which to average the observations together with their footprints, and the
        fewest footprints that a mean may have.
    validation
        Whether these files are only modelled and scored, and not fitted.
    error_correlation, prior_terms_removed, kernel_sum
        For soundings of columns.
    """

    height: float | None = None
    lat: Annotated[float, Field(ge=-90, le=90)] | None = None
    lon: float | None = None
    hours: Annotated[list[Annotated[float, Field(ge=0, le=24)]], Field(min_length=2, max_length=2)] | None = None
    hours_timezone: str = "UTC"
    average: Step | None = None
    least_footprints: Count = 1
    validation: bool = False
    error_correlation: Annotated[float, Field(ge=0, le=1)] = 0.55  # of soundings: IMI's value, found for TROPOMI
    prior_terms_removed: bool = False
    kernel_sum: Annotated[float, Field(gt=0, le=2)] | None = None

    @model_validator(mode="after")
    def _has_hours(self) -> Self:
        if self.hours and self.hours[0] == self.hours[1]:
            raise ValueError("keeps no hour, since 'hours' ends where it starts. [12, 16] keeps 12:00 to 15:59")
        return self

    @model_validator(mode="after")
    def _has_means(self) -> Self:
        if self.least_footprints > 1 and self.average is None:
            raise ValueError(
                "has the key 'least_footprints', so it needs the length of the means, like average = \"4h\""
            )
        return self

    @model_validator(mode="after")
    def _is_reduced(self) -> Self:
        if self.kernel_sum is not None and not self.prior_terms_removed:
            raise ValueError("has the key 'kernel_sum', which is for values with prior_terms_removed = true")
        return self


class Errors(Section):
    """The errors of the model, which add in squares to the measurements' own, as ``[errors]`` describes them.

    Parameters
    ----------
    std
        An amount such as "10 ppb", or a mapping with one for each site.
    relative, relative_to
        A share of the enhancement: the one that is "modelled" from the prior, or the one that is "observed".
    floor
        The least error of an observation, as an amount or a mapping with one for each site. "residual" and
        "percentile" estimate it from the data of each site.
    timescale
        Correlates the error of the model within a site.
    unknown
        An inferred factor on the whole error.
    """

    std: Amount | dict[str, Amount] | None = None
    relative: Amount | None = None
    relative_to: Word[Literal["modelled", "modeled", "observed"]] = "modelled"
    floor: Amount | dict[str, Amount] | None = None
    timescale: Duration | None = None
    unknown: UnknownFactor | None = None

    @model_validator(mode="after")
    def _has_a_share(self) -> Self:
        if "relative_to" in self.model_fields_set and self.relative is None:
            raise ValueError("has the key 'relative_to', so it needs a share such as relative = \"20%\"")
        return self
