"""The sections on what was measured: footprints, observations and their errors."""

from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fipsdask import limits
from fipsdask.study.settings.unknowns import Freedoms, UnknownFactor, UnknownScale, check_scales
from fipsdask.study.settings.values import (
    Amount,
    Count,
    Duration,
    Hours,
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
    """Footprints from STILT, X-STILT, PYSTILT, NAME or FLEXPART. Naming the files is usually enough.

    Examples
    --------
    >>> footprints = fd.study.Footprints(files="footprints/**/*.nc")
    """

    files: Patterns
    """The footprint files."""
    site: str | None = None
    """The observations' site that these footprints belong to. By default the files tell. One `site` for NAME files of
    different towers is refused."""
    height: float | None = None
    """The inlet that these footprints belong to, in metres above the ground. By default the files tell."""
    period: Averaged | None = None
    """The time over which observations are averaged for one footprint. By default it is the file's own, or an hour for
    STILT."""
    stamp: Stamp | None = None
    """Where in that period the receptor's time lies. The period always holds its stamp. By default this is as the file
    states, or else the start."""
    time_resolved: bool | None = None
    """`true` insists on NAME's time-resolved footprints, and `false` on its integrated ones. By default the former are
    taken if some inventory has steps shorter than a day."""
    units: str | None = None
    """The footprints' units, such as `"ppm/(umol/m2/s)"`, where the files lack them or have them wrong. The key must
    correct all files of its section alike, so give files in other units a section of their own."""
    allow_inert: bool = False
    """Whether footprints that state no decay may serve a short-lived gas, such as radon or an HFO. Set it if they hold
    the decay without saying so, or if the air crosses the domain in a small part of the gas's lifetime."""
    max_level: Count | None = None
    """For columns, how many of the retrieval's levels a footprint covers. By default the file tells."""
    top: str | None = None
    """For columns, in place of `max_level`: the height above the ground that a footprint covers, such as `"3 km"` for
    X-STILT's `maxagl`. The standard atmosphere turns it into a share of the air."""
    radius: str | None = None
    """For columns, how far a sounding may lie from its footprint. By default that is `"1 km"`."""

    @model_validator(mode="after")
    def _has_one_top(self) -> Self:
        if self.max_level is not None and self.top is not None:
            raise ValueError("has both 'max_level' and 'top', which each say how far up a column reaches. Keep one")
        return self


class Series(Section):
    """Files of mole fractions. The keys from `columns` to `format` are those of the readers' Layout."""

    files: Patterns
    """The files of mole fractions."""
    units: str | None = None
    """Their units, such as `"ppb"`, where the files lack them or have them wrong."""
    columns: dict[Word[str], str | list[str]] = {}
    """The file's own names for `time`, `value`, `std`, `site`, `height`, `lat`, `lon` and `flag`, such as `{ time =
    "date", value = "ch4" }`. `time` can be a list: a date and a time, or the year, month and day, and optionally the
    hour, minute and second."""
    time_format: str | None = None
    """A `strptime` format, such as `"%y%m%d %H%M%S"`. Several columns are joined with spaces. Without it, times may be
    ISO 8601, have month names, or be like 31/01/2024 if some day above 12 proves the order."""
    timezone: str | None = None
    """The zone of times that name none, such as `"Europe/London"` or `"+01:00"`. By default it is an offset in the
    header, as in `time (UTC-7)`, or else each row's zone in a column `timezone`, or else UTC."""
    stamp: Stamp | None = None
    """Where in its interval each time lies, if the file does not say. `"end"` needs a duration. By default it is the
    middle for GCWerks, and otherwise the start."""
    duration: Averaged | None = None
    """The length of each value's interval, such as `"1min"`, if the file does not say."""
    good_flags: Some[str | int] | None = None
    """The flags of the rows to use, in place of the format's own rule."""
    keep: dict[str, Some[str | int | float]] = {}
    """The values that rows must have, by column or variable, such as `{ type = "air" }` or `{ intake_height = [100,
    185] }`. By default all rows are kept."""
    missing: Some[float | str] = []
    """Further fill values, as numbers or text. Empty cells, `NA`, `nan`, -99, -99.99, -999, -999.99, -9999 and the
    like, and sizes from 1e20, are always missing."""
    site: str | None = None
    """One name for all rows, in place of the file's. For a file of several sites, also choose one with `keep`."""
    format: Word[str] | None = None
    """`"netcdf"` (or `"obspack"`), `"noaa"`, `"icos"`, `"gcwerks"` or `"csv"`. By default the file's content tells."""
    scale: str | None = None
    """The calibration scale that the files are taken to be on, such as `"WMO X2019"`. By default each file tells, and a
    run refuses files on different scales."""


class Observations(Series):
    """Measured mole fractions, from towers, flasks, vehicles or satellites.

    Files from ObsPack, NOAA, ICOS, OpenGHG, AGAGE and GCWerks need no description.

    Examples
    --------
    >>> afternoons = fd.study.Observations(files="observations/*.csv", units="ppb", hours=(12, 16), average="1D")
    """

    height: float | None = None
    """The inlet to keep, in metres above the ground, or the height that the files lack. By default all inlets are
    kept."""
    lat: Annotated[float, Field(ge=-90, le=90)] | None = None
    """The site's latitude in degrees north, in place of the files'."""
    lon: float | None = None
    """The site's longitude in degrees east, in place of the files'."""
    hours: Hours | None = None
    """The hours of the day to keep, by the middle of each observation. `[12, 16]` keeps 12:00 to 15:59, and `[22, 4]`
    keeps the night. By default all are kept."""
    hours_timezone: str = "UTC"
    """The zone of `hours`, such as `"Europe/London"`, or `"solar"` for mean solar time."""
    average: Step | None = None
    """The length of the windows over which a site's observations are averaged, together with their footprints and
    baselines, such as `"4h"`, `"1D"` or `"1 month"`."""
    least_footprints: Count = 1
    """Means of fewer footprints than this are left out."""
    validation: bool = False
    """Whether these files are only modelled and scored, and not fitted."""
    error_correlation: Annotated[float, Field(ge=0, le=1)] = 0.55  # of soundings: IMI's value, found for TROPOMI
    """For columns, the correlation between the errors of the soundings of one footprint."""
    prior_terms_removed: bool = False
    """For columns, whether the retrieval's prior terms have been subtracted from the values already."""
    kernel_sum: Annotated[float, Field(gt=0, le=2)] | None = None
    """For columns that have lost their prior terms and have no kernel, the factor on a background `value` or `series`.
    Write 1 if the background is weighted already."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.hours and self.hours[0] == self.hours[1]:
            raise ValueError("keeps no hour, since 'hours' ends where it starts. [12, 16] keeps 12:00 to 15:59")
        if self.least_footprints > 1 and self.average is None:
            raise ValueError(
                "has the key 'least_footprints', so it needs the length of the means, like average = \"4h\""
            )
        if self.kernel_sum is not None and not self.prior_terms_removed:
            raise ValueError("has the key 'kernel_sum', which is for values with prior_terms_removed = true")
        return self


class Errors(Section):
    """The errors of the model, which add in squares to those of the measurements.

    Examples
    --------
    >>> errors = fd.study.Errors(std="10 ppb", relative="20%", floor="8 ppb")
    """

    std: Amount | dict[str, Amount] | None = None
    """A fixed error such as `"10 ppb"`, or a table with one for each site."""
    relative: Amount | None = None
    """An error that is a share of the enhancement, such as `"20%"`."""
    relative_to: Word[Literal["modelled", "modeled", "observed"]] = "modelled"
    """The enhancement that `relative` is a share of. `"modelled"` is the one that the prior gives, and `"observed"` is
    the observation less the prior background."""
    floor: Amount | dict[str, Amount] | None = None
    """The least that an observation's whole error may be: an amount, or a table with one for each site. `"residual"`
    and `"percentile"` estimate it from the data of each site."""
    timescale: Duration | None = None
    """The time over which the model's error is correlated within a site. All of a site's rows of H then form one block,
    which must fit a worker. By default there is no correlation."""
    unknown: UnknownFactor | None = None
    """A factor on the whole error, which is inferred from the data and named `obs_std`. With `by = "site"` there is one
    for each site."""
    unknown_timescale: UnknownScale | None = None
    """A factor on `timescale`, which is inferred from the data. The results give the timescale itself, as
    `obs_timescale_days`."""
    student_df: Freedoms | None = None
    """The degrees of freedom of Student-t errors, such as 4, so that outliers do not drag the result. The whole
    error is then their scale. By default errors are Gaussian."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.student_df is not None and self.timescale is not None:
            raise ValueError(
                "has both 'student_df' and 'timescale', but Student-t errors are independent. Remove 'timescale', and "
                "average the observations over about that time"
            )
        check_scales(self)
        if "relative_to" in self.model_fields_set and self.relative is None:
            raise ValueError("has the key 'relative_to', so it needs a share such as relative = \"20%\"")
        return self
