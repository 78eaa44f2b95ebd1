"""The covariances that a run file describes."""

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.covariances.correlation import DECAYS, Correlation, Exponential, Independent
from fipsdask.model.covariances.covariance import CovarianceModel
from fipsdask.model.covariances.kronecker import Kronecker
from fipsdask.model.unknown import Flat
from fipsdask.study.fluxes.sectors import STATE_FLUX, GriddedSector
from fipsdask.study.footprints.survey import by_site
from fipsdask.study.settings.fluxes import Sector
from fipsdask.study.settings.measurements import Errors
from fipsdask.study.settings.unknowns import Spread
from fipsdask.study.unknowns import prior_of, with_unknown

LEAST_PERCENT = 5  # a bare share from here on has most likely lost its sign


def share(given: str | float, key: str) -> float:
    """Return a share that is written like 0.5 or "50%"."""
    if not isinstance(given, str) and given >= LEAST_PERCENT:
        raise InputError(f'{key} = {given:g} would be {100 * given:,g}%. Write "{given:g}%" or "{100 * given:g}%".')
    return units.required(given, "%", key) / 100 if isinstance(given, str) else given


def _correlated(settings: Spread, across: Correlation | None = None) -> Correlation:
    if settings.timescale is None:
        return Independent() if across is None else Kronecker(Independent("time"), across)
    return Kronecker(Exponential("time", pd.Timedelta(settings.timescale)), across or Independent())


def of_sector(settings: Sector, sector: GriddedSector, prior: Floats) -> CovarianceModel:
    across, std = None, settings.std
    assert std is not None
    if settings.length is not None:
        unit, metric = ("km", "great_circle") if sector.grid.is_spherical else ("m", "euclidean")
        length = units.required(settings.length, unit, "length")
        across = DECAYS[settings.correlation](sector.grid.names, length, metric=metric)
    if sector.kind == "scale" or (isinstance(std, str) and units.amount(std, "%") is not None):
        stds: Floats | float = share(std, "std") * np.abs(prior)
    elif isinstance(std, str):
        stds = units.required(std, STATE_FLUX, "std")
    else:
        raise InputError(f'The std {std:g} of fluxes could be a share or a flux. Write "50%" or "1 {STATE_FLUX}".')
    return prior_of(
        _correlated(settings, across), stds, prior, settings.lognormal, settings.unknown, f"{sector.name}_std"
    )


def of_background(settings: Spread, name: str, unit: str | None) -> CovarianceModel | Flat:
    """Return the prior of offsets in `unit`, or else of factors."""
    if settings.std is None:
        return Flat()
    std = share(settings.std, "std") if unit is None else units.required(str(settings.std), unit, "std")
    return with_unknown(_correlated(settings).with_std(std), settings.unknown, f"{name}_std")


def of_observations(settings: Errors, rows: pd.DataFrame, unit: str) -> CovarianceModel:
    """Add the model's error to the measurements'. Only the first is correlated, within a site."""
    model = np.zeros(len(rows)) if settings.std is None else by_site(settings.std, rows["site"], unit, "std").to_numpy()
    model = np.hypot(model, share(settings.relative or 0.0, "relative") * rows["signal"].to_numpy())
    total = np.hypot(model, rows["std"].to_numpy())
    if len(exact := rows[total == 0]):
        raise InputError(
            f"The observation at {exact['site'].iloc[0]!r} at {exact['time'].iloc[0]} would have no error. "
            f'Give the error of the model, like std = "5 {unit}".'
        )
    errors = Independent().with_std(total)
    if settings.timescale is not None:
        # A site's receptors at one time, which only their places tell apart, share the model's error.
        along = Exponential("time", pd.Timedelta(settings.timescale), within="site", across=...)
        errors = along.with_std(model) + Independent().with_std(rows["std"].to_numpy())
    return with_unknown(errors, settings.unknown if len(rows) else None, "obs_std")
