"""The sections on the background, to which emissions add."""

from typing import Self

from pydantic import model_validator

from fipsdask.study.settings.measurements import Series
from fipsdask.study.settings.unknowns import Spread
from fipsdask.study.settings.values import Duration, Patterns, Section, Stamp, Step


class BackgroundSeries(Series):
    """A background that was measured, and is interpolated in time to each observation.

    If the files hold several sites, each has its own series. They must be on the observations' calibration scale.
    Observations beyond the ends of the series are left out.

    Examples
    --------
    >>> series = fd.study.BackgroundSeries(files="baseline.csv", units="ppb", longest_gap="10D")
    >>> background = fd.study.Background(series=series)
    """

    longest_gap: Duration | None = None
    """The longest gap to interpolate over. Observations in a longer one are left out. By default it is 60 days, or
    three of the series' usual steps if that is more."""


class Boundary(Spread):
    """A background from the mole fractions at the four edges of the domain.

    They are weighted by the share of a footprint's particles that left there, NAME's `particle_locations_*`. With a
    `std`, a factor on each edge is solved for, as the block `boundary`.

    Examples
    --------
    >>> boundary = fd.study.Boundary(files="cams/ch4_EUROPE_*.nc", std="2%", step="1 month")
    >>> background = fd.study.Background(boundary=boundary)
    """

    files: Patterns
    """Files with the variables `vmr_n`, `vmr_e`, `vmr_s` and `vmr_w`."""
    units: str | None = None
    """Their units, where the files lack them or have them wrong."""
    stamp: Stamp | None = None
    """Where in its step each time lies, if the files give no bounds."""
    step: Step | None = None
    """The time for which each factor holds. By default one holds for the whole period."""


class Offsets(Spread):
    """Offsets to the background that are solved for, as the block `offset`.

    There is one for each step and site that has observations. Without a `std`, their prior is flat.

    Examples
    --------
    >>> offsets = fd.study.Offsets(std="20 ppb", step="1 month")
    >>> background = fd.study.Background(value="1950 ppb", offsets=offsets)
    """

    step: Step | None = None
    """The time for which each offset holds. By default one holds for the whole period."""
    by_site: bool = True
    """Whether each site has offsets of its own. Otherwise all sites share them."""


class Background(Section):
    """The mole fraction that the sites would see without the emissions of the domain.

    Give one of `value`, `series` and `boundary`, or else only `offsets` with a flat prior.

    Examples
    --------
    >>> background = fd.study.Background(value={"TAC": "1950 ppb", "MHD": "1930 ppb"})
    """

    value: str | dict[str, str] | None = None
    """A fixed mole fraction such as `"1950 ppb"`, or a table with one for each site. If the observations are
    enhancements, give `"0 ppb"`."""
    series: BackgroundSeries | None = None
    """A background that was measured."""
    boundary: Boundary | None = None
    """A background from the mole fractions at the edges of the domain."""
    offsets: Offsets | None = None
    """Offsets to the background that are solved for."""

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
