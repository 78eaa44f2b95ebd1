"""The covariances that a run file describes."""

from collections.abc import Mapping
from datetime import timedelta

import numpy as np
import pandas as pd

from fipsdask import units
from fipsdask.errors import InputError
from fipsdask.linalg.arrays import Floats
from fipsdask.model.covariances.correlation import DECAYS, Correlation, Exponential, Independent
from fipsdask.model.covariances.covariance import CovarianceModel
from fipsdask.model.covariances.kronecker import Kronecker
from fipsdask.model.space import Space
from fipsdask.model.unknown import Flat, Unknown
from fipsdask.study.fluxes.emissions import Emissions
from fipsdask.study.fluxes.sectors import GriddedSector
from fipsdask.study.fluxes.stds import StdMap, bound_of, from_amount, share
from fipsdask.study.observations.sites import by_site
from fipsdask.study.settings.fluxes import Sector, Std
from fipsdask.study.settings.schema import Settings
from fipsdask.study.settings.unknowns import Spread, UnknownScale
from fipsdask.study.tables.targets import Prior, scaled_to_totals
from fipsdask.study.unknowns import prior_of, unknown_scale, with_bounds, with_tails, with_unknown


def _timescale(stated: timedelta, unknown: UnknownScale | None, name: str) -> pd.Timedelta | Unknown:
    return pd.Timedelta(stated) if unknown is None else unknown_scale(stated / timedelta(days=1), unknown, name)


def _correlated(settings: Spread, name: str, across: Correlation | None = None) -> Correlation:
    if settings.timescale is None:
        return Independent() if across is None else Kronecker(Independent("time"), across)
    timescale = _timescale(settings.timescale, settings.unknown_timescale, f"{name}_timescale_days")
    return Kronecker(Exponential("time", timescale), across or Independent())


def _correlation(own: Sector, sector: GriddedSector) -> Correlation:
    if own.length is None:
        return _correlated(own, sector.name)
    unit, metric = ("km", "great_circle") if sector.grid.is_spherical else ("m", "euclidean")
    stated, unknown = units.required(own.length, unit, "length"), own.unknown_length
    length = stated if unknown is None else unknown_scale(stated, unknown, f"{sector.name}_length_{unit}")
    return _correlated(own, sector.name, DECAYS[own.correlation](sector.grid.names, length, metric=metric))


def of_sector(settings: Settings, sector: GriddedSector, emissions: Emissions) -> tuple[CovarianceModel, list[str]]:
    """Return the prior covariance of a sector's block, and notes on it."""
    own, space = settings.sectors[sector.name], emissions.prior.space
    correlation, prior = _correlation(own, sector), emissions.prior.values[space.slices[sector.name]]
    stds, notes = _stds(settings, sector, emissions, prior)
    if isinstance(own.std, Std) and own.std.total is not None:
        as_stated = _correlation(own.model_copy(update={"unknown_length": None, "unknown_timescale": None}), sector)
        matrix = as_stated.build(Space({sector.name: space[sector.name]})).matrix
        stds = scaled_to_totals(own.std, Prior(matrix, stds, own.lognormal), sector, emissions, settings)
    model = prior_of(correlation, stds, prior, own.lognormal, own.unknown, f"{sector.name}_std")
    lower, upper = bound_of(own.lower, sector.kind, "lower"), bound_of(own.upper, sector.kind, "upper")
    if lower is not None and upper is not None and lower >= upper:
        raise InputError(f"lower = {own.lower!r} is not below upper = {own.upper!r}. Change one of them.")
    return with_bounds(model, lower, upper), notes


def _stds(settings: Settings, sector: GriddedSector, emissions: Emissions, prior: Floats) -> tuple[Floats, list[str]]:
    """Return the elements' stds, or the pattern that the std of a total scales, and notes on them."""
    own, recipe = settings.sectors[sector.name], emissions.recipe
    assert own.std is not None
    if not isinstance(own.std, Std):
        return from_amount(own.std, sector.kind, prior), []
    if own.std.files is None:
        return np.abs(prior) if prior.any() else np.ones(len(prior)), []
    mapped, notes = StdMap.open(own.std, own, sector, settings.gas, recipe.period), []
    if unused := mapped.unused():
        notes.append(
            f"Sector {sector.name}: {100 * unused:.3g}% of its map of stds lies in elements without a flux, which no "
            'factor can change. To use that part too, set state = "flux".'
        )
    return mapped.stds([recipe.steps.period(number, recipe.period) for number in emissions.numbers]), notes


def of_background(settings: Spread, name: str, unit: str | None) -> CovarianceModel | Flat:
    """Return the prior of offsets in `unit`, or else of factors."""
    if settings.std is None:
        return Flat()
    std = share(settings.std, "std") if unit is None else units.required(str(settings.std), unit, "std")
    return with_unknown(_correlated(settings, name).with_std(std), settings.unknown, f"{name}_std")


def of_observations(of_gas: Settings, rows: pd.DataFrame) -> CovarianceModel:
    """Add the model's error to the measurements'. Only the first is correlated, within a site."""
    settings, unit = of_gas.errors, of_gas.obs_units
    fixed: Floats = np.zeros(len(rows))
    if settings.std is not None:
        fixed = by_site(settings.std, rows["site"], unit, "std").to_numpy()
    relative: Floats = share(settings.relative or 0.0, "relative") * _enhancement(of_gas, rows)
    measured: Floats = rows["std"].to_numpy()
    model: Floats = np.hypot(fixed, relative)
    if settings.floor is not None:
        lacking = _floor(settings.floor, rows, unit) ** 2 - rows["std"] ** 2
        least: Floats = lacking.clip(lower=0).to_numpy() ** 0.5
        model = np.maximum(model, least)
    total = np.hypot(model, measured)
    if len(exact := rows[total == 0]):
        raise InputError(
            f"The observation at {exact['site'].iloc[0]!r} at {exact['time'].iloc[0]} would have no error. "
            f'Give the error of the model, like std = "5 {unit}".'
        )
    errors = Independent().with_std(total)
    if settings.timescale is not None:
        # A site's receptors at one time, which only their places tell apart, share the model's error.
        unknown = settings.unknown_timescale if len(rows) else None
        timescale = _timescale(settings.timescale, unknown, of_gas.named("obs_timescale_days"))
        along = Exponential("time", timescale, within="site", across=...)
        errors = along.with_std(model) + Independent().with_std(measured)
    errors = with_unknown(errors, settings.unknown if len(rows) else None, of_gas.named("obs_std"))
    return with_tails(errors, settings.student_df)


def _floor(given: str | float | Mapping[str, str | float], rows: pd.DataFrame, unit: str) -> pd.Series:
    method = given.strip().lower() if isinstance(given, str) else None
    if method == "residual":
        residuals = rows["value"] - rows["baseline"] - rows["signal"]
        return residuals.groupby(rows["site"]).transform("std", ddof=0)
    if method == "percentile":
        months = rows["value"].groupby([rows["site"], rows["time"].dt.to_period("M")])
        spreads = months.median() - months.quantile(0.05)
        return rows["site"].map(spreads.groupby("site").mean()).astype(np.float64)
    return by_site(given, rows["site"], unit, "floor")


def _enhancement(settings: Settings, rows: pd.DataFrame) -> Floats:
    if settings.errors.relative_to != "observed":
        return np.asarray(rows["signal"], np.float64)
    if (background := settings.background) and not (background.value or background.series or background.boundary):
        raise InputError(
            "The observed enhancement is the observation less the background, and the background has only offsets "
            "with a flat prior. Give it a 'value' too, or remove 'relative_to'."
        )
    return np.asarray(rows["value"] - rows["baseline"], np.float64)
