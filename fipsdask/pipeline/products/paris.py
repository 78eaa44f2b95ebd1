"""Fluxes and mole fractions as CF datasets, in the layout of the PARIS project that FLUXIE reads."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

import fipsdask
from fipsdask import units
from fipsdask.draws.summary import summarize
from fipsdask.linalg.arrays import Floats, Sparse, cut
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import Space
from fipsdask.pipeline.job import Job
from fipsdask.posterior.posterior import Posterior
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.steps import Period
from fipsdask.study.tables.totals import Regions

TIME = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian", "dtype": "float64", "_FillValue": None}
MOST_PRODUCTS, MOST_SOLVES = 5000, 500  # that exact maps may take in the observation and the iterative method
DRAWS = 1000
COVARIANCE_ROWS = 1000
AXES = {
    True: {"latitude": "degrees_north", "longitude": "degrees_east"},
    False: {"y": "m", "x": "m"},
}


def datasets(job: Job, posterior: Posterior) -> dict[str, xr.Dataset]:
    if (emissions := job.built.emissions) is None:
        return {}
    found = {"fluxes": _fluxes(job, posterior, emissions)}
    if job.settings.footprints and job.settings.save_mole_fractions:
        found["mole_fractions"] = _mole_fractions(job, posterior)
    about = {"Conventions": "CF-1.8", "species": emissions.gas.name, "source": f"fipsdask {fipsdask.__version__}"}
    for data in found.values():
        data.attrs = about | data.attrs
        data["time"].attrs["standard_name"] = "time"
        data["time"].encoding = dict(TIME)
    return found


def _operator(rows: Sparse, posterior: Posterior) -> Operator:
    return Operator(rows, Space({"rows": pd.RangeIndex(rows.shape[0])}), posterior.space)


def _fluxes(job: Job, posterior: Posterior, emissions: Emissions) -> xr.Dataset:
    grid, sectors = emissions.grid, emissions.recipe.sectors
    periods = list(emissions.recipe.steps.cut(emissions.recipe.period).values())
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
    found = {}
    for sector in sectors:
        fluxes, leverages = zip(*(emissions.fluxes(sector, period) for period in periods), strict=True)
        found[sector.name] = np.concatenate(fluxes), sparse.vstack(leverages, format="csr")
    for name, values in _maps(found, posterior, partial(_variances, job, posterior)):
        described = {"units": units.FLUX, "long_name": name.replace("_", " "), "cell_methods": "time: mean area: mean"}
        if name.startswith("stdev") and name.endswith("posterior") and not _is_exact(posterior):
            described["comment"] = "estimated from draws"
        data[name] = ("time", *axes), values.reshape(len(periods), *grid.shape), described
    if job.countries is not None:
        data.update(_countries(job.countries, posterior, emissions, periods))
    return data


def _is_exact(posterior: Posterior) -> bool:
    """Return whether the maps get exact stds, or else estimates from draws."""
    m, n = posterior.problem.shape
    return {"observation": min(m, n) <= MOST_PRODUCTS, "iterative": n <= MOST_SOLVES}.get(posterior.method, True)


def _variances(job: Job, posterior: Posterior, rows: Sparse) -> Floats:
    W = _operator(rows, posterior)
    if _is_exact(posterior):
        return np.asarray(posterior.uncertainty(W)["posterior_std"] ** 2)
    settings = job.settings.draws
    draws = posterior.draws(*((settings.count, settings.seed) if settings else (DRAWS, 0)))
    return np.asarray(summarize((W @ draws)["rows"], quantiles=[0.5])["std"] ** 2)


def _maps(
    found: dict[str, tuple[Floats, Sparse]], posterior: Posterior, variances: Callable[[Sparse], Floats]
) -> Iterator[tuple[str, Floats]]:
    """Yield each map of each sector, and of their total. Each row of a sector's Λ has one entry at most.

    So a cell's variance follows from those of elements and of pairs of them, which are far fewer than the cells.
    """
    size, prior = len(posterior.mean), posterior.problem.prior
    shift, before = posterior.mean.values - prior.values, posterior.problem.prior_cov.variances.values
    element = {name: np.asarray((own != 0) @ np.arange(1, size + 1)) - 1 for name, (_, own) in found.items()}
    used = np.unique(np.concatenate(list(element.values())))
    after, identity = np.zeros(size), sparse.eye_array(size, format="csr")
    if len(used := used[used >= 0]):
        after[used] = variances(identity[used])
    maps = {
        name: np.array([flux, flux + own @ shift, own.power(2) @ before, own.power(2) @ after])
        for name, (flux, own) in found.items()
    }
    total: Any = sum(maps.values())
    for a, b in combinations(found, 2):
        if len(cells := np.flatnonzero((element[a] >= 0) & (element[b] >= 0))):
            pairs, ranks = np.unique(element[a][cells] * size + element[b][cells], return_inverse=True)
            i, j = np.divmod(pairs, size)
            # Scaled alike, so that the smaller of two variances is not lost in the larger.
            s, t = (np.sqrt(np.where(after[k] > 0, after[k], 1.0)) for k in (i, j))
            sums = variances(sparse.csr_array(identity[i] / s[:, None] + identity[j] / t[:, None]))
            twice = (sums - after[i] / s**2 - after[j] / t**2) * s * t
            total[3, cells] += twice[ranks] * found[a][1].sum(axis=1)[cells] * found[b][1].sum(axis=1)[cells]
    for name, (*means, prior_variance, variance) in ((maps if len(maps) > 1 else {}) | {"total": total}).items():
        for when, mean, square in zip(("prior", "posterior"), means, (prior_variance, variance), strict=True):
            yield f"flux_{name}_{when}", mean
            yield f"stdev_flux_{name}_{when}", np.sqrt(np.maximum(square, 0))


def _countries(
    regions: Regions, posterior: Posterior, emissions: Emissions, periods: Sequence[Period]
) -> dict[str, Any]:
    count, factor = len(regions.names), 1 / emissions.gas.factor("kg/yr", "mol/s", "")
    totals, weights = zip(
        *(emissions.totals(regions.shares, emissions.recipe.sectors, p) for p in periods), strict=True
    )
    W, prior = factor * sparse.vstack(weights, format="csr"), factor * np.concatenate(totals)
    covariances = []
    for some in cut(len(periods), COVARIANCE_ROWS // count):
        joint = posterior.cov(_operator(W[some.start * count : some.stop * count], posterior)).dense()
        covariances += list(np.einsum("titj->tij", joint.reshape(2 * (some.stop - some.start, count))))
    stds = posterior.uncertainty(_operator(W, posterior))
    columns = {
        "flux_total_prior_country": prior,
        "flux_total_posterior_country": prior + W @ (posterior.mean.values - emissions.prior.values),
        "stdev_flux_total_prior_country": stds["prior_std"],
        "stdev_flux_total_posterior_country": stds["posterior_std"],
    }
    grid, names = emissions.grid, regions.names.astype(str).to_numpy(object)
    fractions = regions.shares.astype(np.float32).toarray().reshape(count, *grid.shape)
    return {
        **{
            name: (("time", "country"), np.reshape(np.asarray(v), (-1, count)), {"units": "kg yr-1"})
            for name, v in columns.items()
        },
        "covariance_flux_total_posterior_country": (
            ("time", "country", "country_2"),
            covariances,
            {"units": "kg2 yr-2"},
        ),
        "country_fraction": (("country", *AXES[grid.is_spherical]), fractions, {"units": "1"}, {"zlib": True}),
        "country": ("country", names),
        "country_2": ("country_2", names),
    }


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
