"""Observed and modelled mole fractions, with the baseline and each sector's part, as a dataset for each gas."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from fipsdask import units
from fipsdask.linalg.arrays import Floats
from fipsdask.linalg.covariances import varying
from fipsdask.pipeline.products import contributions
from fipsdask.pipeline.products.contributions import Contributions
from fipsdask.pipeline.products.netcdf import TIME
from fipsdask.posterior.posterior import Posterior
from fipsdask.study.built import Built
from fipsdask.study.fluxes.emissions import Emissions

BASELINE = "bc"  # for boundary conditions, as PARIS names it
PLACES = {
    "latitude": ("lat", {"units": "degrees_north", "standard_name": "latitude"}),
    "longitude": ("lon", {"units": "degrees_east", "standard_name": "longitude"}),
    "intake_height": ("height", {"units": "m"}),
}


def datasets(built: Built, posterior: Posterior, deviations: Floats | None, gases: list[str]) -> Iterator[xr.Dataset]:
    """Yield the dataset of each gas. Its held-out observations follow the fitted ones."""
    assert built.emissions is not None and built.rows is not None
    problem, emissions = posterior.problem, built.emissions
    errors = problem.at(posterior.unknowns["mean"].to_numpy()) if problem.parameters else problem
    modelled = contributions.of_fitted(built, posterior, deviations)
    variances, draws = errors.obs_cov.variances.values / posterior.gamma, modelled.draws
    table = _table(built.rows, emissions, modelled, variances).assign(is_fitted=True)
    if (held := built.held_out) is not None:
        modelled = contributions.of_held_out(held, emissions, posterior, deviations)
        # An Unknown of a site that is not fitted has no posterior.
        is_known = not varying.keys_of(held.obs_cov.matrix)
        variances = held.obs_cov.variances.values / posterior.gamma if is_known else np.full(len(held.rows), np.nan)
        table = pd.concat([table, _table(held.rows, emissions, modelled, variances).assign(is_fitted=False)])
        draws = max(draws, modelled.draws)
    for gas in gases:
        data = _dataset(table[table["species"] == gas])
        if draws:
            data["stdev_mf_posterior"].attrs["comment"] = f"estimated from {draws} draws"
        yield data


def _table(rows: pd.DataFrame, emissions: Emissions, modelled: Contributions, variances: Floats) -> pd.DataFrame:
    """Return the rows with their mole fractions in mol/mol."""
    columns = {"mf_observed": rows["value"].to_numpy(float)}
    names = [f"sector_{name}" if name == BASELINE else name for name in emissions.sectors]
    for k, when in enumerate(("prior", "posterior")):
        columns |= {f"mf_{when}": modelled.total[:, k], f"mf_{BASELINE}_{when}": modelled.baseline[:, k]}
        columns |= {f"mf_{name}_{when}": modelled.sectors[:, k, number] for number, name in enumerate(names)}
    columns |= {"stdev_mf_posterior": modelled.std, "stdev_mf_total": np.sqrt(variances)}
    factors = {unit: units.factor(unit, units.MOLE_FRACTION, "") for unit in rows["units"].unique()}
    factor = rows["units"].map(factors).to_numpy(float)
    labels = rows[["species", "site", "time", "begin", "end", "lat", "lon", "height"]]
    return labels.assign(**{name: factor * values for name, values in columns.items()})


def _dataset(table: pd.DataFrame) -> xr.Dataset:
    codes, sites = pd.factorize(table["site"], sort=True)
    bounds, flags = table[["begin", "end"]].to_numpy("M8[ns]"), table["is_fitted"].to_numpy(np.int8)
    fractions = table.filter(regex="^(stdev_)?mf_")
    receptors = table["time"].to_numpy("M8[ns]")
    return xr.Dataset(
        {
            **{name: ("index", own.to_numpy(), {"units": "mol mol-1"}) for name, own in fractions.items()},
            **{name: ("index", table[column].to_numpy(float), about) for name, (column, about) in PLACES.items()},
            "number_of_identifier": ("index", codes, {"long_name": "position in platform"}),
            "assimilation_flag": ("index", flags, {"long_name": "1 if fitted, and 0 if held out"}),
            "receptor_time": xr.Variable("index", receptors, {"long_name": "the receptor's time"}, dict(TIME)),
            "time_bnds": (("index", "nbnds"), bounds),
        },
        {"time": ("index", bounds[:, 0] + np.diff(bounds)[:, 0] / 2), "platform": sites.to_numpy(object)},
        {"title": "Observed and modelled mole fractions"},
    )
