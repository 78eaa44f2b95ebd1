"""Everything that a run reads off its draws, from one generation of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import dask.array as da
import pandas as pd
import xarray as xr

from fipsdask.api import Draws, Posterior, Vector, summarize
from fipsdask.pipeline.job import Job
from fipsdask.pipeline.sheets import Sheet, labels_of

PREDICTIONS = {False: "fitted", True: "predicted"}  # by whether they have noise


@dataclass(frozen=True)
class Simulated:
    quantiles: Mapping[str, pd.DataFrame]  # of each aggregate
    tables: dict[str, Sheet]


def simulate(job: Job, posterior: Posterior) -> Simulated:
    if (settings := job.settings.draws) is None:
        return Simulated({}, {})
    states = posterior.draws(settings.count, settings.seed)
    quantities = _quantities(job, states)
    noises = [] if job.settings.prediction is None else sorted(job.settings.prediction.noise)
    arrays = [*quantities.values(), *(states.predict(noise=noise).data for noise in noises)]
    summaries = summarize([xr.DataArray(array, dims=("draw", "row")) for array in arrays], quantiles=settings.quantiles)
    found = dict(zip(quantities, summaries, strict=False))
    tables = {name: _derived(job, name, found[name]) for name in job.settings.derived}
    if noises:
        tables["prediction"] = _prediction(job.problem.obs, dict(zip(noises, summaries[len(found) :], strict=True)))
    return Simulated({name: _by_quantile(found[name]["quantiles"]) for name in job.aggregates}, tables)


def _quantities(job: Job, states: Draws) -> dict[str, da.Array]:
    """Return the draws, draw x row, of the aggregates and the derived quantities."""
    known = {name: states[name].data.reshape(len(states), -1) for name in job.problem.parameters.unknowns}
    known |= {name: (W @ states).data for name, W in job.aggregates.items()}
    for name, quantity in job.derived.items():
        known[name] = quantity.draws(known)
    return {name: known[name] for name in (*job.aggregates, *job.derived)}


def _by_quantile(values: xr.DataArray) -> pd.DataFrame:
    return values.transpose("row", "quantile").to_pandas().rename(columns=lambda q: f"q{q}")


def _figures(mean: xr.DataArray, std: xr.DataArray, quantiles: xr.DataArray) -> pd.DataFrame:
    return pd.DataFrame({"mean": mean, "std": std}).join(_by_quantile(quantiles))


def _derived(job: Job, name: str, summary: xr.Dataset) -> Sheet:
    settings, values = job.settings.derived[name], _figures(summary["mean"], summary["std"], summary["quantiles"])
    errors = _figures(summary["mcse"], summary["std_mcse"], summary["quantiles_mcse"]).add_suffix("_error")
    if settings.exceedance is not None and settings.factor == 1:
        shown = {"mean": "probability", "mean_error": "probability_error"}
    else:
        shown = {column: column for column in values} | {"mean_error": "mcse"}
    return Sheet(labels_of(job.derived[name].space), values.join(errors), shown=shown)


def _prediction(obs: Vector, summaries: Mapping[bool, xr.Dataset]) -> Sheet:
    values = pd.DataFrame({"observed": obs.values})
    for noise, summary in summaries.items():
        figures = _figures(summary["mean"], summary["std"], summary["quantiles"])
        values = values.join(figures.add_prefix(f"{PREDICTIONS[noise]}_"))
    shown = {column: column for column in values if "_q" not in column}
    return Sheet(labels_of(obs.space), values, _coverage(obs, summaries[True]) if True in summaries else "", shown)


def _coverage(obs: Vector, predicted: xr.Dataset) -> str:
    low, high = float(predicted["quantile"].min()), float(predicted["quantile"].max())
    bottom, top = predicted["quantiles"].sel(quantile=[low, high]).to_numpy()
    inside = ((bottom <= obs.values) & (obs.values <= top)).mean()
    return f"{inside:.0%} of the observations lie between predicted_q{low} and predicted_q{high}" if low < high else ""
