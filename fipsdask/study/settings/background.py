"""The sections on the background, to which emissions add."""

from typing import Self

from pydantic import model_validator

from fipsdask.study.settings.measurements import Series
from fipsdask.study.settings.unknowns import Spread
from fipsdask.study.settings.values import Duration, Patterns, Section, Stamp, Step


class BackgroundSeries(Series):
    """A measured background. It takes the layout of `Observations`, and is not interpolated over `longest_gap`."""

    longest_gap: Duration | None = None


class Boundary(Spread):
    """Mole fractions at the domain's edges. With a `std`, each edge's factor is solved for."""

    files: Patterns
    units: str | None = None
    stamp: Stamp | None = None
    step: Step | None = None


class Offsets(Spread):
    """Solved offsets for each `step`, and each site if `by_site`. Without a `std` their prior is flat."""

    step: Step | None = None
    by_site: bool = True


class Background(Section):
    """The mole fraction without the domain's emissions, as ``[background]`` describes it.

    Parameters
    ----------
    value, series, boundary
        One of: an amount such as "1950 ppb" or one for each site, a `BackgroundSeries`, or a `Boundary`.
    offsets
        `Offsets` that are solved for on top of it.
    """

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
