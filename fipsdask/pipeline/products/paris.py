"""Fluxes and mole fractions as CF files, in the layout of the PARIS project that FLUXIE reads."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import xarray as xr
from scipy import sparse

import fipsdask
from fipsdask import units
from fipsdask.linalg.arrays import Floats, Sparse, cut
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products import flux_maps, mole_fractions, netcdf
from fipsdask.pipeline.products.fluxie import FLUXES, country_codes, mole_fraction_files
from fipsdask.pipeline.products.netcdf import TIME, Slab
from fipsdask.pipeline.products.spreads import DRAWS, Spreads, are_maps_exact
from fipsdask.posterior.posterior import Posterior
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.steps import Period
from fipsdask.study.tables.totals import Regions
from fipsdask.study.tables.weights import SLAB_ENTRIES, totals_over

AXES = {
    True: {"latitude": "degrees_north", "longitude": "degrees_east"},
    False: {"y": "m", "x": "m"},
}


def write(job: Job, posterior: Posterior, deviations: Floats | None, folder: Path) -> list[Path]:
    """Write the files that the run has into a folder, and return them. `deviations` are a few draws' from the mean."""
    if (emissions := job.built.emissions) is None:
        return []
    periods = list(emissions.recipe.steps.cut(emissions.recipe.period).values())
    countries = () if job.countries is None else _countries(job.countries, posterior, emissions, periods)
    fluxes = _described(_axes(job, emissions, periods), emissions.gas.name)
    netcdf.write(fluxes, folder / FLUXES, chain(_maps(job, posterior, emissions), countries))
    if names := mole_fraction_files(job.settings):
        for gas, data in zip(
            names, mole_fractions.datasets(job.built, posterior, deviations, list(names)), strict=True
        ):
            netcdf.write(_described(data, gas), folder / names[gas])
    return [folder / name for name in (FLUXES, *names.values())]


def _described(data: xr.Dataset, gas: str | None) -> xr.Dataset:
    about = {"Conventions": "CF-1.8", "species": gas, "source": f"fipsdask {fipsdask.__version__}"}
    data.attrs = about | data.attrs
    data["time"].attrs |= {"standard_name": "time", "bounds": "time_bnds"}
    data["time"].encoding, data["time_bnds"].encoding = dict(TIME), dict(TIME)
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
            "time": ("time", bounds[:, 0] + np.diff(bounds)[:, 0] / 2),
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
    if job.countries is None:
        return data
    names, codes = np.array(list(country_codes(job.countries).items()), object).T
    return data.assign_coords(country=codes, country_2=codes, country_name=("country", names))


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
    weights: dict[str, tuple[Floats, Sparse]] = {}
    for sector in emissions.recipe.sectors:
        prior, W = totals_over(emissions, regions.shares, [sector], periods)
        weights[sector.name] = factor * prior, factor * W
    priors, matrices = zip(*weights.values(), strict=True)
    # As in the maps, a single sector is only the total.
    weights = weights if len(weights) > 1 else {}
    weights[flux_maps.TOTAL] = np.sum(priors, axis=0), sum(matrices)
    spreads, shift = Spreads(posterior), posterior.mean.values - emissions.prior.values
    stds = _stds(spreads, {name: W for name, (_, W) in weights.items()})
    for name, (prior, W) in weights.items():
        for form, values in {
            "flux_{}_prior_country": prior,
            "flux_{}_posterior_country": prior + W @ shift,
            "stdev_flux_{}_prior_country": stds[name][:, 0],
            "stdev_flux_{}_posterior_country": stds[name][:, 1],
        }.items():
            yield form.format(name), xr.Variable(("time", "country"), values.reshape(-1, count), {"units": "kg yr-1"})
    _, W = weights[flux_maps.TOTAL]
    for blocks in spreads.within_steps(W, stds[flux_maps.TOTAL][:, 1] ** 2, count):
        covariances = xr.Variable(("time", "country", "country_2"), blocks, {"units": "kg2 yr-2"})
        yield "covariance_flux_total_posterior_country", covariances
    for some in cut(count, SLAB_ENTRIES // grid.size):
        fractions = regions.shares[some].astype(np.float32).toarray().reshape(-1, *grid.shape)
        yield "country_fraction", xr.Variable(("country", *AXES[grid.is_spherical]), fractions, {"units": "1"})


def _stds(spreads: Spreads, weights: Mapping[str, Sparse]) -> dict[str, Floats]:
    """Return the prior and posterior std of each row, in one go. Fixed sectors and repeats cost nothing."""
    solved = [name for name, W in weights.items() if W.nnz and name != flux_maps.TOTAL]
    total = weights[flux_maps.TOTAL]
    is_repeat = len(solved) == 1 and not (weights[solved[0]] - total).nnz
    asked = [flux_maps.TOTAL, *([] if is_repeat else solved)]
    rows = sparse.vstack([weights[name] for name in asked], format="csr")
    table = spreads.posterior.uncertainty(spreads.operator(rows))[["prior_std", "posterior_std"]]
    found = dict(zip(asked, np.split(table.to_numpy(), len(asked)), strict=True))
    if is_repeat:
        found[solved[0]] = found[flux_maps.TOTAL]
    return dict.fromkeys(weights, np.zeros((total.shape[0], 2))) | found
