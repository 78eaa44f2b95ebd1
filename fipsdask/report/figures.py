"""The report's figures, as Matplotlib Figures. None touches pyplot or Matplotlib's settings."""

import pandas as pd
import xarray as xr
lazy from matplotlib.figure import Figure

from fipsdask.errors import InputError
from fipsdask.model import aggregate
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import BLOCK, Space
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import maps as _maps
from fipsdask.report import residuals as _residuals
from fipsdask.report import totals as _totals
from fipsdask.report.fit import ObservationFit, fit

__all__ = ["maps", "residuals", "series", "totals"]

MOMENTS = ["prior_mean", "posterior_mean", "prior_std", "posterior_std"]


def totals(source: Posterior | pd.DataFrame, W: Operator | None = None, *, units: str = "") -> Figure:
    """Draw aggregates with 95% intervals: a posterior's under W (by default each block's sum), or a table's.

    A table has an aggregate's columns, as a run writes them. Its labels are the columns before those, or its index.
    """
    if isinstance(source, Posterior):
        W = aggregate.sum(source.space) if W is None else W
        table, rows = _totals.with_intervals(_totals.moments(source, W), source, W), W.rows
    else:
        table, rows = _labelled(source)
        units = units or ", ".join(table["units"].unique() if "units" in table else [])
    if not rows.size:
        raise InputError("There are no aggregates to draw. Give at least one row.")
    return _totals.draw(table, rows, units)


def _labelled(table: pd.DataFrame) -> tuple[pd.DataFrame, Space]:
    if lacking := [name for name in MOMENTS if name not in table]:
        raise InputError(f"The table lacks the columns {lacking}. Give an aggregate's table, or a Posterior and W.")
    if before := list(table.columns[: min(map(table.columns.get_loc, MOMENTS))]):
        table = table.set_index(before)
    rows, order = Space.from_index(table.index, None if BLOCK in table.index.names else "")
    return table if order is None else table.iloc[order], rows


def maps(source: Posterior | xr.Dataset, block: str | None = None, *, units: str = "") -> Figure:
    """Draw the prior, the posterior, their difference and the uncertainty reduction, each averaged over time.

    `source` is a run's fluxes.nc, or a posterior with a block (by default the first) on latitudes and longitudes.
    """
    if isinstance(source, xr.Dataset):
        if "flux_total_posterior" not in source:
            raise InputError(f"The dataset has {list(source)} but no 'flux_total_posterior'. Give a run's fluxes.nc.")
        return _maps.draw(_maps.of_fluxes(source))
    found = list(_maps.gridded(source.space))
    if not found or block not in (None, *found):
        raise InputError(
            f"{'No block lies' if block is None else f'Block {block!r} does not lie'} on a grid in {source.space}. "
            "A map needs levels of numbers named lat and lon, or latitude and longitude."
        )
    return _maps.draw(_maps.of_block(source, block or found[0], source.variances.values, units))


def series(posterior: Posterior, *, units: str = "", seed: int = 0) -> Figure:
    """Draw a sample of the observations with their modelled values and predictive intervals, by site."""
    return _residuals.series(_fit(posterior, seed), units)


def residuals(posterior: Posterior, *, units: str = "", seed: int = 0) -> Figure:
    """Draw modelled against observed values, the residuals, and the data among their replications."""
    return _residuals.residuals(_fit(posterior, seed), units)


def _fit(posterior: Posterior, seed: int) -> ObservationFit:
    if not len(posterior.problem.obs):
        raise InputError("The problem has no observations, so there is no fit to draw.")
    return fit(posterior, seed)
