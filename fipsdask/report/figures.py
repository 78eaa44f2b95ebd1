"""The report's figures, as Matplotlib Figures. None touches pyplot or Matplotlib's settings.

Each takes a `width` in inches, for which its panels are laid out while its text keeps its size.
"""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import xarray as xr
lazy from matplotlib.figure import Figure

from fipsdask import countries
from fipsdask.errors import InputError
from fipsdask.model import aggregate
from fipsdask.model.inputs import units_by_block
from fipsdask.model.operators.operator import Operator
from fipsdask.model.space import BLOCK, Space
from fipsdask.posterior.posterior import Posterior
from fipsdask.report import map_panels
from fipsdask.report import maps as _maps
from fipsdask.report import residuals as _residuals
from fipsdask.report import totals as _totals
from fipsdask.report.canvas import WIDE
from fipsdask.report.fit import ObservationFit, fit
from fipsdask.units import Gas, ratio

__all__ = ["maps", "residuals", "series", "totals"]

MOMENTS = ["prior_mean", "posterior_mean", "prior_std", "posterior_std"]


def totals(
    source: Posterior | pd.DataFrame, W: Operator | None = None, *, units: str = "", width: float = WIDE
) -> Figure:
    """Draw aggregates with their 95% intervals, before and after the observations.

    Parameters
    ----------
    source : Posterior or DataFrame
        A posterior, or a table with an aggregate's columns as a run writes them. Its labels are the columns before
        those, or its index.
    W : Operator, optional
        A posterior's aggregates. By default each block is summed.
    units : str, optional
        The label of the axis. A table that has units of its own is converted to these.
    width : float, optional
        The width in inches.

    Returns
    -------
    matplotlib.figure.Figure
        Its `savefig` writes it to a file.

    Examples
    --------
    >>> posterior = fd.solve(fd.examples.two_regions())
    >>> figure = fd.figures.totals(posterior, fd.aggregate.sum(posterior.space, "region"), units="Tg/yr")
    """
    if isinstance(source, Posterior):
        W = aggregate.sum(source.space) if W is None else W
        table, rows = _totals.with_intervals(_totals.moments(source, W), source, W), W.rows
    else:
        table, rows = _labelled(source)
        own = ", ".join(table["units"].unique() if "units" in table else [])
        table, units = table[MOMENTS] * _factor(own, units), units or own
    if not rows.size:
        raise InputError("There are no aggregates to draw. Give at least one row.")
    known = countries.identify(rows.index.unique("country")) if "country" in rows.index.names else {}
    return _totals.draw(table, rows, units, {name: own.name for name, own in known.items()}).at(width)


def _labelled(table: pd.DataFrame) -> tuple[pd.DataFrame, Space]:
    if lacking := [name for name in MOMENTS if name not in table]:
        raise InputError(f"The table lacks the columns {lacking}. Give an aggregate's table, or a Posterior and W.")
    if before := list(table.columns[: min(map(table.columns.get_loc, MOMENTS))]):
        table = table.set_index(before)
    rows, order = Space.from_index(table.index, None if BLOCK in table.index.names else "")
    return table if order is None else table.iloc[order], rows


def _factor(own: str, wanted: str) -> float:
    """Return what converts values to the units that are wanted. For values that have none, those are only a label."""
    if not own or wanted in ("", own):
        return 1.0
    if (found := ratio(own, wanted)) is None:
        raise InputError(
            f"The values are in {own!r}, which cannot be converted to {wanted!r}. Give units of that kind."
        )
    return found


def maps(
    source: Posterior | xr.Dataset,
    block: str | None = None,
    *,
    units: str = "",
    extent: Sequence[float] | None = None,
    colors: str | None = None,
    limits: Sequence[float] | None = None,
    log: bool = False,
    sites: pd.DataFrame | None = None,
    width: float = WIDE,
) -> Figure:
    """Draw the prior, the posterior, their difference and the uncertainty reduction, each averaged over time.

    Parameters
    ----------
    source : Posterior or Dataset
        A run's fluxes.nc, or a posterior with a block on latitudes and longitudes.
    block : str, optional
        The block of a posterior to draw. By default it is the first that lies on a map.
    units : str, optional
        Those to convert to, such as "kg/km2/yr". If a block states no units, they are only a label.
    extent : list of float, optional
        South, north, west and east. By default the maps show the regions of the totals, or where the observations see.
    colors, limits, log : optional
        The colour scale of the prior and the posterior: a colormap, its two ends, and whether it is logarithmic.
    sites : DataFrame, optional
        A table of `site`, `lat` and `lon` to mark. By default these come from the labels of a posterior's observations.
    width : float, optional
        The width in inches.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> figure = fd.figures.maps(fd.solve(fd.examples.towers()), extent=[50, 54, -4, 1])
    """
    if isinstance(source, xr.Dataset):
        if "flux_total_posterior" not in source:
            raise InputError(f"The dataset has {list(source)} but no 'flux_total_posterior'. Give a run's fluxes.nc.")
        fields = _maps.of_fluxes(source)
        fields = fields.emitted(Gas(source.attrs.get("species")), units) if fields.units else fields.scaled(1, units)
    else:
        fields = _of_posterior(source, block, units)
    if sites is not None:
        if (places := _maps.places(sites)) is None:
            raise InputError(f"The sites have the columns {list(sites)}. Give numbers named lat and lon, and a site.")
        fields = replace(fields, sites=places)
    return map_panels.draw(fields, map_panels.MapStyle(extent, colors, limits, log)).at(width)


def _of_posterior(posterior: Posterior, block: str | None, units: str) -> _maps.Fields:
    found = list(_maps.gridded(posterior.space))
    if not found or block not in (None, *found):
        raise InputError(
            f"{'No block lies' if block is None else f'Block {block!r} does not lie'} on a grid in {posterior.space}. "
            "A map needs levels of numbers named lat and lon, or latitude and longitude."
        )
    own = posterior.problem.state_units.get(block := block or found[0], "")
    fields = _maps.of_block(posterior, block, posterior.variances.values).scaled(_factor(own, units), units or own)
    return replace(fields, sites=_maps.places_in(posterior.problem.obs.space))


def series(posterior: Posterior, *, units: str = "", seed: int = 0, width: float = WIDE) -> Figure:
    """Draw a sample of the observations by site, with their modelled values, predictive intervals and baseline.

    The baseline is the problem's offset, and what any blocks named background, boundary or offset add.

    Parameters
    ----------
    posterior : Posterior
        The posterior that models the observations.
    units : str, optional
        A label for the observations, if their problem states none.
    seed : int, default 0
        The seed of the draws behind the intervals.
    width : float, optional
        The width in inches.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> figure = fd.figures.series(fd.solve(fd.examples.towers()))
    """
    found = _fit(posterior, seed)
    return _residuals.series(_residuals.series_of(found, _units(posterior, units), found.baseline(posterior))).at(width)


def residuals(posterior: Posterior, *, units: str = "", seed: int = 0, width: float = WIDE) -> Figure:
    """Draw modelled against observed values, the residuals, and the data among their replications.

    Parameters
    ----------
    posterior : Posterior
        The posterior that models the observations.
    units, seed, width : optional
        As for `figures.series`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> figure = fd.figures.residuals(fd.solve(fd.examples.towers()))
    """
    return _residuals.residuals(_fit(posterior, seed), _units(posterior, units)).at(width)


def _units(posterior: Posterior, label: str) -> dict[str, str]:
    return units_by_block(label, posterior.problem.obs.space, "units") | posterior.problem.obs_units


def _fit(posterior: Posterior, seed: int) -> ObservationFit:
    if not len(posterior.problem.obs):
        raise InputError("The problem has no observations, so there is no fit to draw.")
    return fit(posterior, seed)
