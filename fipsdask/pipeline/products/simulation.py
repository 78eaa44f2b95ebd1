"""Everything that a run reads off its draws, from one generation of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import pandas as pd
import xarray as xr

from fipsdask.draws.draws import Draws
from fipsdask.draws.summary import summarize
from fipsdask.linalg.arrays import Floats
from fipsdask.model.vector import Vector
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.products.contributions import draws_to_keep
from fipsdask.pipeline.products.fluxie import mole_fraction_files
from fipsdask.pipeline.products.persisting import persisted
from fipsdask.pipeline.products.sheets import ResultTable, labels_of
from fipsdask.posterior.members.fit import ObservationSample
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import fit, maps
from fipsdask.report.inference import MOST_DRAWS, Export, Quantities
from fipsdask.runtime.scratch import Scratch

PREDICTIONS = {False: "fitted", True: "predicted"}  # by whether they have noise
CHEAP_VARIANCES = 2000  # elements, up to which maps get exact stds by any method
SMOOTH_DRAWS = 500  # give a std to 3%, which a map does not show


@dataclass(frozen=True)
class Simulated:
    fitted: fit.ObservationFit | None = None  # unless there are no observations
    variances: Floats | None = None  # of the state, for maps
    variance_draws: int = 0  # from how many draws those are estimated, if they are not the posterior's own
    quantiles: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # of each aggregate
    tables: dict[str, ResultTable] = field(default_factory=dict)
    draws: xr.DataTree | None = None
    deviations: Floats | None = None  # of a few draws from the mean, for the spread of modelled mole fractions


def simulate(job: Job, posterior: Posterior) -> Simulated:
    """Without [draws], only the report's figures need any."""
    settings, enough = job.settings.draws, fit.enough_draws(posterior)
    if settings is None:
        return _for_figures(job, posterior, enough)
    states = posterior.draws(settings.count, settings.seed)
    quantities = _quantities(job, states)
    noises = [] if job.settings.prediction is None else sorted(job.settings.prediction.noise)
    predictions = {noise: states.predict(noise=noise).data for noise in noises}
    sample, replicated = fit.thinned(posterior, min(settings.count, MOST_DRAWS)), None
    if len(sample.rows):
        replicated = predictions[True][:, sample.rows] if True in predictions else fit.replications(states, sample)
    export = Export.of(posterior, states, quantities, partial(_quantities, job), sample, replicated)
    summarized = [*(draws for _, draws in quantities.values()), *predictions.values()]
    with Scratch(states.origin.scratch) as scratch:
        of_state = [_squares(job, posterior, states), _deviations(job, posterior, states)]
        summarized, *small = persisted([summarized, export.arrays, *of_state], scratch)
        summaries = summarize([xr.DataArray(array, dims=("draw", "row")) for array in summarized], settings.quantiles)
        exported, squares, deviations = dask.compute(*small, scheduler="sync")
    found = dict(zip(quantities, summaries, strict=False))
    tables = {name: _derived(job, name, found[name]) for name in job.settings.derived}
    if noises:
        tables["prediction"] = _prediction(job.problem.obs, dict(zip(noises, summaries[len(found) :], strict=True)))
    if settings.count < fit.FEW_DRAWS:
        shown = _for_figures(job, posterior, enough)
    else:
        replications = exported.get("posterior_predictive", [None])[0]
        shown = replace(_figured(job, posterior, sample, replications, squares, settings.count), deviations=deviations)
    quantiles = {name: _by_quantile(found[name]["quantiles"]) for name in job.aggregates}
    return replace(shown, quantiles=quantiles, tables=tables, draws=export.tree(exported, job.units))


def _for_figures(job: Job, posterior: Posterior, count: int) -> Simulated:
    sample, replicated, squares, deviations = fit.thinned(posterior, count), None, None, None
    if not job.problem.indefinite:
        states = posterior.draws(count, seed=0)
        lazy = [fit.replications(states, sample) if len(sample.rows) else None, _squares(job, posterior, states)]
        with Scratch(states.origin.scratch) as scratch:
            kept = persisted([*lazy, _deviations(job, posterior, states)], scratch)
            replicated, squares, deviations = dask.compute(*kept, scheduler="sync")
    return replace(_figured(job, posterior, sample, replicated, squares, count), deviations=deviations)


def _figured(
    job: Job, posterior: Posterior, sample: ObservationSample, replicated: Any, squares: Any, count: int
) -> Simulated:
    fitted = fit.ObservationFit.of(posterior, sample, replicated) if len(sample.rows) else None
    if squares is not None:
        return Simulated(fitted, squares / count, count)
    return Simulated(fitted, posterior.variances.values if _maps_state(job) and _has_variances(posterior, 0) else None)


def _maps_state(job: Job) -> bool:
    return job.built.emissions is None and bool(maps.gridded(job.problem.prior.space))


def _has_variances(posterior: Posterior, draws: int) -> bool:
    """Return whether the exact variances are worth their cost, given that many draws."""
    return posterior.space.size <= CHEAP_VARIANCES or (posterior.method == "state" and draws < SMOOTH_DRAWS)


def _squares(job: Job, posterior: Posterior, states: Draws) -> da.Array | None:
    """Return each element's sum of squared deviations, if maps need them in place of its variance."""
    if not _maps_state(job) or _has_variances(posterior, len(states)):
        return None
    return ((states.data - da.from_array(posterior.mean.values, -1)) ** 2).sum(axis=0)


def _deviations(job: Job, posterior: Posterior, states: Draws) -> da.Array | None:
    """Return draws less the mean, spread evenly so that they come from all along the chains."""
    if not mole_fraction_files(job.settings):
        return None
    stride = -(-len(states) // draws_to_keep(posterior.space.size))
    return states.data[::stride] - da.from_array(posterior.mean.values, -1)


def _quantities(job: Job, states: Draws) -> Quantities:
    """Return the labels and draws of the aggregates and the derived quantities."""
    known = {name: states[name].data.reshape(len(states), -1) for name in job.problem.parameters.unknowns}
    for name, W in job.aggregates.items():
        known[name] = (W @ states).data + job.shifts[name] if name in job.shifts else (W @ states).data
    for name, quantity in job.derived.items():
        known[name] = quantity.draws(known)
    spaces = {name: W.rows for name, W in job.aggregates.items()} | {n: q.space for n, q in job.derived.items()}
    return {name: (space, known[name]) for name, space in spaces.items()}


def _by_quantile(values: xr.DataArray) -> pd.DataFrame:
    return values.transpose("row", "quantile").to_pandas().rename(columns=lambda q: f"q{q}")


def _figures(mean: xr.DataArray, std: xr.DataArray, quantiles: xr.DataArray) -> pd.DataFrame:
    return pd.DataFrame({"mean": mean, "std": std}).join(_by_quantile(quantiles))


def _derived(job: Job, name: str, summary: xr.Dataset) -> ResultTable:
    settings, values = job.settings.derived[name], _figures(summary["mean"], summary["std"], summary["quantiles"])
    errors = _figures(summary["mcse"], summary["std_mcse"], summary["quantiles_mcse"]).add_suffix("_error")
    if settings.exceedance is not None and settings.factor == 1:
        shown = {"mean": "probability", "mean_error": "probability_error"}
    else:
        shown = {column: column for column in values} | {"mean_error": "mcse"}
    return ResultTable(
        labels_of(job.derived[name].space), values.join(errors), "", shown, job.units.get(name, ""), job.known[name]
    )


def _prediction(obs: Vector, summaries: Mapping[bool, xr.Dataset]) -> ResultTable:
    values = pd.DataFrame({"observed": obs.values})
    for noise, summary in summaries.items():
        figures = _figures(summary["mean"], summary["std"], summary["quantiles"])
        values = values.join(figures.add_prefix(f"{PREDICTIONS[noise]}_"))
    shown = {column: column for column in values if "_q" not in column}
    return ResultTable(
        labels_of(obs.space), values, _coverage(obs, summaries[True]) if True in summaries else "", shown
    )


def _coverage(obs: Vector, predicted: xr.Dataset) -> str:
    low, high = float(predicted["quantile"].min()), float(predicted["quantile"].max())
    bottom, top = predicted["quantiles"].sel(quantile=[low, high]).to_numpy()
    inside = ((bottom <= obs.values) & (obs.values <= top)).mean()
    return f"{inside:.0%} of the observations lie between predicted_q{low} and predicted_q{high}" if low < high else ""
