"""Small invented problems to try things on. The examples of the reference start from them."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask.model.covariances.correlation import Exponential, Independent
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.model.vector import Vector
from fipsdask.problem import Problem

__all__ = ["study_settings", "towers", "two_regions"]

TOWERS = {"Hill": (51.0, -3.0), "Coast": (53.0, 0.0), "Town": (51.0, 0.0)}


def two_regions() -> Problem:
    """Return a problem that is small enough to check by hand.

    The regions north and south each have a prior flux of 10 ± 2. The site "hill" sees the north, "coast" sees the
    south, and "town" sees their sum. Each makes one observation, with an error of 1.

    Returns
    -------
    Problem
        Its state is the block "flux" by region, and its observations are the block "ch4" by site.

    Examples
    --------
    >>> problem = fd.examples.two_regions()
    >>> problem.obs["ch4"].to_dict()
    {'hill': 12.0, 'coast': 9.0, 'town': 22.0}
    """
    state = Space({"flux": pd.Index(["north", "south"], name="region")})
    sites = Space({"ch4": pd.Index(["hill", "coast", "town"], name="site")})
    return Problem(
        prior=Vector([10.0, 10.0], state),
        prior_cov=Independent().with_std(2.0),
        obs=Vector([12.0, 9.0, 22.0], sites),
        obs_cov=Independent().with_std(1.0),
        forward=Operator(np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]), sites, state),
    )


def towers() -> Problem:
    """Return a problem on a map, in which three towers see 12 cells for two days.

    The prior is a factor of 1 ± 0.5 on each cell, and the true factor is 1.3 everywhere.

    Returns
    -------
    Problem
        Its state is the block "flux" by lat and lon, and its observations are the block "ch4" by site and time.

    Examples
    --------
    >>> fd.examples.towers()
    Problem(state=Space(flux: 12 by lat, lon), obs=Space(ch4: 48 by site, time))
    """
    frame = (10 * _footprints()).to_series().unstack(["lat", "lon"])
    forward = Operator.from_frame(frame, rows="ch4", cols="flux")
    truth = forward @ Vector(1.3, forward.cols)
    return Problem(
        prior=Vector(1.0, forward.cols),
        prior_cov=Exponential(["lat", "lon"], 100, metric="great_circle").with_std(0.5),
        obs=Vector(np.random.default_rng(1).normal(1900 + truth.values, 2), forward.rows),
        obs_cov=Independent().with_std(2.0),
        forward=forward,
        offset=1900,
        obs_units="ppb",
    )


def study_settings() -> dict[str, Any]:
    """Return the settings of a small study, with its footprints, observations and inventory in memory.

    Of three towers, "Hill" is fitted, "Coast" is held out, and "Town" has no observations yet. The true emissions
    are 1.3 times the inventory's.

    Returns
    -------
    dict
        The keys of a run file, for `Study`.

    Examples
    --------
    >>> fd.Study(fd.examples.study_settings())
    Study(footprints, observations, species, sectors, background, errors, validation, totals)
    """
    footprints = _footprints().rename("fp").assign_attrs(units="(mol/mol)/(mol/m2/s)")
    flux = xr.full_like(footprints.isel(site=0, time=0, drop=True), 1e-8).rename("flux").assign_attrs(units="mol/m2/s")
    ppb = 1900 + 1.3e9 * xr.dot(footprints.drop_sel(site="Town"), flux)
    return {
        "species": "ch4",
        "footprints": {"files": [footprints.sel(site=site, drop=True).assign_attrs(site=site) for site in TOWERS]},
        "observations": {"files": ppb.to_dataframe("value").reset_index(), "units": "ppb"},
        "sectors": {"farms": {"files": flux, "coarsen": 2, "std": "50%"}},
        "background": {"value": "1900 ppb"},
        "errors": {"std": "2 ppb"},
        "validation": {"sites": "Coast"},
        "totals": {"domain": {"units": "Gg/yr"}},
    }


def _footprints() -> xr.DataArray:
    """Return random sensitivities that fall with the distance from each tower."""
    times = pd.date_range("2024-07-01", periods=16, freq="3h")
    coords = {"site": list(TOWERS), "time": times, "lat": [51.0, 52.0, 53.0], "lon": [-3.0, -2.0, -1.0, 0.0]}
    weather = xr.DataArray(np.random.default_rng(0).exponential(size=(3, 16, 3, 4)), coords)
    lat, lon = (xr.DataArray(list(own), dims="site") for own in zip(*TOWERS.values(), strict=True))
    return weather / (1 + (weather.lat - lat) ** 2 + (weather.lon - lon) ** 2)
