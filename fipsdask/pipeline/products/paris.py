"""Fluxes and mole fractions as CF files, in the layout of the PARIS project that FLUXIE reads."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import fipsdask
from fipsdask import units
from fipsdask.linalg.arrays import cut
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products import flux_maps, netcdf
from fipsdask.pipeline.products.netcdf import Slab
from fipsdask.pipeline.products.spreads import DRAWS, Spreads, are_maps_exact
from fipsdask.posterior.posterior import Posterior
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.steps import Period
from fipsdask.study.tables.totals import Regions
from fipsdask.study.tables.weights import SLAB_ENTRIES, totals_over

FLUXES, MOLE_FRACTIONS = "fluxes.nc", "mole_fractions.nc"
TIME = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian", "dtype": "float64", "_FillValue": None}
AXES = {
    True: {"latitude": "degrees_north", "longitude": "degrees_east"},
    False: {"y": "m", "x": "m"},
}


def write(job: Job, posterior: Posterior, folder: Path) -> list[Path]:
    """Write the files that the run has into a folder, and return them."""
    if (emissions := job.built.emissions) is None:
        return []
    periods = list(emissions.recipe.steps.cut(emissions.recipe.period).values())
    countries = () if job.countries is None else _countries(job.countries, posterior, emissions, periods)
    fluxes = _described(_axes(job, emissions, periods), emissions)
    netcdf.write(fluxes, folder / FLUXES, chain(_maps(job, posterior, emissions), countries))
    if not (job.settings.footprints and job.settings.save_mole_fractions):
        return [folder / FLUXES]
    netcdf.write(_described(_mole_fractions(job, posterior), emissions), folder / MOLE_FRACTIONS)
    return [folder / FLUXES, folder / MOLE_FRACTIONS]


def _described(data: xr.Dataset, emissions: Emissions) -> xr.Dataset:
    about = {"Conventions": "CF-1.8", "species": emissions.gas.name, "source": f"fipsdask {fipsdask.__version__}"}
    data.attrs = about | data.attrs
    data["time"].attrs["standard_name"] = "time"
    data["time"].encoding = dict(TIME)
    return data


def _axes(job: Job, emissions: Emissions, periods: Sequence[Period]) -> xr.Dataset:
    """Return all of fluxes.nc that does not come in slabs."""
    grid = emissions.grid
    bounds, axes = np.array([[each.start, each.end] for each in periods], "M8[ns]"), AXES[grid.is_spherical]
    data = xr.Dataset(
        {
            "time_bnds": (("time", "nbnds"), bounds),
            "cell_area": (list(axes), grid.areas.reshape(grid.shape), {"units": "m2"}),
        },
        {
            "time": ("time", bounds[:, 0] + np.diff(bounds)[:, 0] / 2, {"bounds": "time_bnds"}),
            **{
                name: xr.Variable(
                    name,
                    centres,
                    {"units": unit, "standard_name": name if grid.is_spherical else f"projection_{name}_coordinate"},
                    {"_FillValue": None},
                )
                for (name, unit), centres in zip(axes.items(), (grid.north, grid.east), strict=True)
            },
        },
        {"title": "Prior and posterior fluxes", "comment": " ".join(job.built.notes)},
    )
    data["time_bnds"].encoding = dict(TIME)
    if job.countries is None:
        return data
    names = job.countries.names.astype(str).to_numpy(object)
    return data.assign_coords(country=names, country_2=names)


def _maps(job: Job, posterior: Posterior, emissions: Emissions) -> Iterator[Slab]:
    grid, settings, draws = emissions.grid, job.settings.draws, None
    if not are_maps_exact(posterior.method, *posterior.problem.shape):
        draws = (settings.count, settings.seed) if settings else (DRAWS, 0)
    dims = "time", *AXES[grid.is_spherical]
    for name, values in flux_maps.maps(emissions, Spreads(posterior, draws)):
        described = {"units": units.FLUX, "long_name": name.replace("_", " "), "cell_methods": "time: mean area: mean"}
        if draws and name.startswith("stdev") and name.endswith("posterior"):
            described["comment"] = "estimated from draws"
        yield name, xr.Variable(dims, values.astype(np.float32).reshape(-1, *grid.shape), described)


def _countries(
    regions: Regions, posterior: Posterior, emissions: Emissions, periods: Sequence[Period]
) -> Iterator[Slab]:
    count, factor, grid = len(regions.names), 1 / emissions.gas.factor("kg/yr", "mol/s", ""), emissions.grid
    prior, W = (factor * part for part in totals_over(emissions, regions.shares, emissions.recipe.sectors, periods))
    spreads = Spreads(posterior)
    stds = posterior.uncertainty(spreads.operator(W))
    for name, values in {
        "flux_total_prior_country": prior,
        "flux_total_posterior_country": prior + W @ (posterior.mean.values - emissions.prior.values),
        "stdev_flux_total_prior_country": stds["prior_std"].to_numpy(),
        "stdev_flux_total_posterior_country": stds["posterior_std"].to_numpy(),
    }.items():
        yield name, xr.Variable(("time", "country"), values.reshape(-1, count), {"units": "kg yr-1"})
    for blocks in spreads.within_steps(W, stds["posterior_std"].to_numpy() ** 2, count):
        covariances = xr.Variable(("time", "country", "country_2"), blocks, {"units": "kg2 yr-2"})
        yield "covariance_flux_total_posterior_country", covariances
    for some in cut(count, SLAB_ENTRIES // grid.size):
        fractions = regions.shares[some].astype(np.float32).toarray().reshape(-1, *grid.shape)
        yield "country_fraction", xr.Variable(("country", *AXES[grid.is_spherical]), fractions, {"units": "1"})


def _mole_fractions(job: Job, posterior: Posterior) -> xr.Dataset:
    problem, labels = job.problem, job.problem.obs.space.index
    factor = units.factor(job.built.obs_units, units.MOLE_FRACTION, "")
    errors = problem.at(posterior.unknowns["mean"].to_numpy()) if problem.parameters else problem
    columns = {
        "mf_observed": problem.obs.values,
        "mf_prior": posterior.prior_modeled_obs.values,
        "mf_posterior": posterior.modeled_obs.values,
        "stdev_mf_total": np.sqrt(errors.obs_cov.variances.values / posterior.gamma),
    }
    codes, sites = pd.factorize(labels.get_level_values("site"), sort=True)
    return xr.Dataset(
        {name: ("index", factor * values, {"units": "mol mol-1"}) for name, values in columns.items()}
        | {"number_of_identifier": ("index", codes, {"long_name": "position in platform"})},
        {
            "time": ("index", labels.get_level_values("time").to_numpy("M8[ns]"), {"long_name": "the receptor's time"}),
            "platform": sites.to_numpy(object),
        },
        {"title": "Observed and modelled mole fractions"},
    )
